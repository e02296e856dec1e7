"""A teacher's beam search in CTranslate2, which is several times faster than fairseq's."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import ctranslate2
import numpy as np
import torch
from ctranslate2.converters import fairseq as converter
from ctranslate2.specs import Activation, TransformerSpec
from fairseq.models.transformer import TransformerModelBase

from fairseq_ext.errors import InputError
from fairseq_ext.nat.engines.eager import EagerEngine
from fairseq_ext.nat.engines.stages import TeacherStages
from fairseq_ext.runtime.batching import CutShort, Row, longest_output
from fairseq_ext.runtime.engine import BOS, EOS, PAD, UNK

_ACTIVATIONS = {
    "gelu": Activation.GELU,
    "gelu_fast": Activation.GELUTanh,
    "gelu_accurate": Activation.GELUTanh,
    "swish": Activation.SWISH,
}


def _convert(teacher: TransformerModelBase, out: Path) -> None:
    """Fill an empty folder, from a frozen teacher on the CPU. A token's name there is its number.

    The library's own converter would read the checkpoint again, and needs its task and its data.
    """
    cfg, sides = teacher.cfg, (teacher.encoder, teacher.decoder)
    spec = TransformerSpec.from_config(
        tuple(len(side.layers) for side in sides),
        cfg.encoder.attention_heads,
        pre_norm=cfg.encoder.normalize_before,
        activation=_ACTIVATIONS.get(str(cfg.activation_fn), Activation.RELU),
        layernorm_embedding=cfg.layernorm_embedding,
    )
    converter.set_transformer_encoder(spec.encoder, teacher.encoder)
    converter.set_transformer_decoder(spec.decoder, teacher.decoder)
    source, target = (_names(range(side.embed_tokens.num_embeddings)) for side in sides)
    spec.register_source_vocabulary(source)
    spec.register_target_vocabulary(target)
    spec.config.bos_token, spec.config.unk_token = str(BOS), str(UNK)
    spec.config.eos_token = spec.config.decoder_start_token = str(EOS)
    spec.validate()
    spec.optimize()
    spec.save(str(out))


def _names(row: Row) -> list[str]:
    return list(map(str, np.asarray(row).tolist()))


class NoGpuError(Exception):
    """CTranslate2 loads a cuBLAS of its own version, which PyTorch's wheels need not bring."""


class TranslatorSearch:
    """It can take `workers` batches at once. On a CPU, that is one for each thread."""

    def __init__(
        self,
        teacher: TransformerModelBase,
        device: torch.device,
        precision: str,
        beam: int,
        lenpen: float,
    ) -> None:
        self._traits = TeacherStages(teacher).traits
        self.source_limit, self._beam, self._lenpen = self._traits.source_limit, beam, lenpen
        try:
            self._start(teacher, device, precision)
            self._engine.translate_batch([_names([UNK, EOS])], max_decoding_length=1)
        except (RuntimeError, ValueError) as error:
            if device.type == "cpu" or isinstance(error, InputError):
                raise
            raise NoGpuError(str(error).strip().partition("\n")[0]) from error

    def _start(self, teacher: TransformerModelBase, device: torch.device, precision: str) -> None:
        if precision not in (offered := ctranslate2.get_supported_compute_types(device.type)):
            raise InputError(
                f"CTranslate2 has no {precision} on this {device.type.upper()}, only "
                f"{', '.join(sorted(offered))}"
            )
        threads = torch.get_num_threads()
        self.workers = threads if device.type == "cpu" else 1
        with tempfile.TemporaryDirectory() as scratch:
            _convert_checked(teacher, Path(scratch))
            self._engine = ctranslate2.Translator(
                scratch,
                device.type,
                compute_type=precision,
                inter_threads=self.workers,
                intra_threads=threads // self.workers,
            )

    def best_rows(self, sources: Sequence[Row]) -> list[list[int]]:
        most = longest_output(max(map(len, sources)), self._traits.target_limit)
        found = self._engine.translate_batch(
            list(map(_names, sources)),
            beam_size=self._beam,
            length_penalty=self._lenpen,
            max_input_length=0,
            max_decoding_length=most,
            suppress_sequences=[[str(PAD)]],
        )
        rows = ([*map(int, one.hypotheses[0]), EOS] for one in found)
        return [CutShort(row) if len(row) > most else row for row in rows]


def _convert_checked(teacher: TransformerModelBase, out: Path) -> None:
    """CTranslate2 lacks some of fairseq's options, so both must score a sentence alike."""
    engine = EagerEngine(TeacherStages(teacher))
    length = min(5, engine.traits.source_limit, engine.traits.target_limit)
    row = np.array([[UNK + 1, UNK, UNK + 1, UNK + 1, EOS][-length:]])
    given = {"tokens": row, "rows": np.zeros(1, np.int64), "outputs": row}
    (expected,) = engine.run("rank", memory=engine.run("read", tokens=row)[0], **given)
    try:
        _convert(teacher, out)
        (found,) = ctranslate2.Translator(str(out)).score_batch(
            [_names(row[0])], [_names(row[0, :-1])]
        )
        np.testing.assert_allclose(found.log_probs, expected[0], atol=1e-3, rtol=1e-3)
    except Exception as error:  # A part that it does not know can raise any.
        raise InputError(
            "CTranslate2 cannot compute what this teacher does; leave out --ctranslate2"
        ) from error
