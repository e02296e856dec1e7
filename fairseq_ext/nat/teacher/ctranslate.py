"""A teacher's beam search in CTranslate2, which is several times faster than fairseq's."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import ctranslate2
import numpy as np
import torch
from ctranslate2.converters import fairseq as converter
from ctranslate2.specs import Activation, TransformerSpec

from fairseq_ext.errors import InputError
from fairseq_ext.generate.scoring import score
from fairseq_ext.models.fairseq import FairseqModel
from fairseq_ext.models.protocol import Prompt
from fairseq_ext.nat.teacher.model import Teacher
from fairseq_ext.runtime.batching import Output, Row, System, longest_output
from fairseq_ext.tokenization.special_ids import BOS, EOS, PAD, UNK
from fairseq_ext.transformer.framed import FramedTransformer

_ACTIVATIONS = {
    "gelu": Activation.GELU,
    "gelu_fast": Activation.GELUTanh,
    "gelu_accurate": Activation.GELUTanh,
    "swish": Activation.SWISH,
}


def _convert(teacher: Teacher, out: Path) -> None:
    """Fill an empty folder, from a frozen teacher on the CPU. A token's name there is its number.

    The library's own converter would read the checkpoint again, and needs its task and its data.
    """
    cfg = teacher.cfg
    sides = (teacher.encoder, teacher.decoder)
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
    spec.config.bos_token = str(BOS)
    spec.config.unk_token = str(UNK)
    spec.config.eos_token = str(EOS)
    spec.config.decoder_start_token = _Frame.of(teacher).start[0]
    spec.validate()
    spec.optimize()
    spec.save(str(out))


def _names(row: Row) -> list[str]:
    return list(map(str, np.asarray(row).tolist()))


class _Frame(NamedTuple):
    """The names of the tokens that the teacher would put around its sentences itself."""

    before: list[str]
    after: list[str]
    start: list[str]

    @classmethod
    def of(cls, teacher: Teacher) -> "_Frame":
        if not isinstance(teacher, FramedTransformer):
            return cls([], [], [str(EOS)])
        encoder = teacher.encoder
        decoder = teacher.decoder
        return cls(*map(_names, (encoder.before, encoder.after, decoder.start)))

    def source(self, row: Row) -> list[str]:
        return [*self.before, *_names(row), *self.after]


class UnsupportedError(InputError):
    """CTranslate2 lacks something that this teacher or precision needs."""


class NoGpuError(Exception):
    """CTranslate2 loads a cuBLAS of its own version, which PyTorch's wheels need not bring."""


class TranslatorSearch(System):
    """On a CPU, it takes a batch for each thread at once."""

    def __init__(
        self,
        teacher: Teacher,
        device: torch.device,
        precision: str,
        beam: int,
        lenpen: float,
    ) -> None:
        self.source_limit, self._target_limit = teacher.max_positions()
        self._beam = beam
        self._lenpen = lenpen
        self._frame = _Frame.of(teacher)
        self.engine = f"CTranslate2 in {precision}"
        try:
            self._start(teacher, device, precision)
            self._engine.translate_batch([_names([UNK, EOS])], max_decoding_length=1)
        except (RuntimeError, ValueError) as error:
            if device.type == "cpu" or isinstance(error, InputError):
                raise
            raise NoGpuError(str(error).strip().partition("\n")[0]) from error

    def _start(self, teacher: Teacher, device: torch.device, precision: str) -> None:
        if precision not in (offered := ctranslate2.get_supported_compute_types(device.type)):
            raise UnsupportedError(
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

    def translate(self, sources: Sequence[Row]) -> list[Output]:
        most = longest_output(max(map(len, sources)), self._target_limit)
        forced = self._frame.start[1:]
        found = self._engine.translate_batch(
            list(map(self._frame.source, sources)),
            target_prefix=[forced] * len(sources) if forced else None,
            beam_size=self._beam,
            length_penalty=self._lenpen,
            max_input_length=0,
            min_decoding_length=len(forced) + 1,
            max_decoding_length=len(forced) + most,
            suppress_sequences=[[str(PAD)]],
        )
        rows = ([*map(int, one.hypotheses[0][len(forced) :]), EOS] for one in found)
        return [Output(row, len(row) > most) for row in rows]


def _convert_checked(teacher: Teacher, out: Path) -> None:
    """CTranslate2 lacks some of fairseq's options, so both must score a sentence alike."""
    row = [UNK + 1, UNK, UNK + 1, UNK + 1, EOS][-min(5, *teacher.max_positions()) :]
    (expected,) = score(FairseqModel(teacher), [Prompt([EOS], row)], [row], "the teacher")
    try:
        _convert(teacher, out)
        frame = _Frame.of(teacher)
        engine = ctranslate2.Translator(str(out))
        (found,) = engine.score_batch([frame.source(row)], [frame.start[1:] + _names(row[:-1])])
        scores = found.log_probs[-len(row) :]
        np.testing.assert_allclose(scores, -expected.losses, atol=1e-3, rtol=1e-3)
    except Exception as error:  # A part that it does not know can raise any.
        raise UnsupportedError(
            "CTranslate2 cannot compute what this teacher does; leave out --ctranslate2"
        ) from error
