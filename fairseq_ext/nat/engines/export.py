"""Writing a student as a folder that runs without PyTorch. `runtime.exported` has the format."""

import hashlib
import logging
import tempfile
from pathlib import Path

import onnx
import onnxruntime
from onnx.external_data_helper import set_external_data

from fairseq_ext.data.vocabularies import Vocabularies
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import new_folder, writing
from fairseq_ext.nat.engines.stages import Stages, StudentStages, TeacherStages
from fairseq_ext.nat.engines.tracing import trace
from fairseq_ext.nat.student.model import FertilityTransformer, check_padding
from fairseq_ext.nat.teacher.model import Teacher
from fairseq_ext.nat.training.statistics import complete
from fairseq_ext.runtime.onnx import exported
from fairseq_ext.runtime.search.decoding import Decoding, check_guide, warn_of_numbers
from fairseq_ext.tokenization.config import TokenizerConfig

logger = logging.getLogger(__name__)

_PAGE = 4096
_MOST_WEIGHTS = 520_000_000
_ONLY_FATAL = 4
_Places = dict[bytes, tuple[str, int]]
"""The file and offset of the weights with each digest."""


def fits_onnx(teacher: Teacher) -> bool:
    """Whether each of its graphs stays below the 2 GB that a protocol buffer can have."""
    decoder = teacher.decoder
    sizes = [sum(p.numel() for p in side.parameters()) for side in (teacher.encoder, decoder)]
    sizes[1] += decoder.embed_tokens.weight.numel() if decoder.share_input_output_embed else 0
    return max(sizes) <= _MOST_WEIGHTS


def export_student(
    student: FertilityTransformer,
    teacher: Teacher | None,
    words: Vocabularies,
    tokenizer_config: TokenizerConfig,
    decoding: Decoding,
    precision: str,
    out: Path,
) -> None:
    if teacher is not None and not fits_onnx(teacher):
        raise InputError(
            "the teacher is too large for ONNX, whose graphs hold 2 GB; make its vocabulary "
            "smaller with `fairseq-ext trim`, or leave out --teacher"
        )
    check_padding(student)  # A module that starts at zero shows its fault only once trained.
    tokenizer = words.tokenizer(tokenizer_config)
    words.complete_counts(tokenizer_config)  # For the calibration of int8.
    complete(student, words)
    models: dict[str, Stages] = {"student": StudentStages(student)}
    decoding = decoding.suiting(models["student"].traits)
    warn_of_numbers(decoding, models["student"].traits)
    guide = models["student"].guide
    check_guide(decoding, models["student"].traits, guide is not None)
    if teacher is not None:
        models["teacher"] = TeacherStages(teacher)
    with new_folder(out) as draft:
        saved: _Places = {}
        if guide:
            guide.save(draft / exported.NGRAMS)
        for stage, role in exported.stages(teacher is not None).items():
            graph = _simplify(trace(models[role], stage, precision))
            _save(graph, draft, *exported.graph_files(stage), saved)
        traits = {role: stages.traits for role, stages in models.items()}
        languages = {"source_lang": words.source_lang, "target_lang": words.target_lang}
        exported.describe(
            draft, tokenizer, tokenizer_config, traits, decoding, precision=precision, **languages
        )
    logger.info("wrote %s", out)


def _simplify(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Fold constants now, and not at each start. The basic level adds only standard operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = _ONLY_FATAL  # An error is raised too, and so would be told twice.
    with tempfile.TemporaryDirectory() as scratch, writing(Path(scratch)):
        options.optimized_model_filepath = path = str(Path(scratch, "graph.onnx"))
        onnxruntime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])
        simple = onnx.load(path)
    # It names the newest version of every operator set, which an older runtime would refuse.
    del simple.opset_import[:]
    simple.opset_import.extend(graph.opset_import)
    return simple


def _save(graph: onnx.ModelProto, folder: Path, name: str, weights: str, saved: _Places) -> None:
    """Weights that lie apart, each on pages of its own, are mapped into memory and not copied.

    Those that an earlier graph has too, such as shared embeddings, are not written again.
    """
    with (folder / weights).open("wb") as stream:
        for tensor in graph.graph.initializer:
            if len(tensor.raw_data) >= _PAGE:
                if (digest := hashlib.sha256(tensor.raw_data).digest()) not in saved:
                    stream.write(bytes(-stream.tell() % _PAGE))
                    saved[digest] = weights, stream.tell()
                    stream.write(tensor.raw_data)
                set_external_data(tensor, *saved[digest], len(tensor.raw_data))
                tensor.ClearField("raw_data")
    (folder / name).write_bytes(graph.SerializeToString())
