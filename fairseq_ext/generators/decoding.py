"""The settings for decoding with a student, and the generator that they call for."""

import math
from dataclasses import dataclass
from typing import Any

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.generators.npd import NoisyParallelGenerator, Sampling
from fairseq_ext.generators.one_pass import RULES, OnePassGenerator
from fairseq_ext.models.frozen import freeze

MAX_SAMPLES = 1000
ONNX_PRECISIONS = ("float32", "int8")


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """Each field is named after its flag of `fairseq-generate`."""

    fertility_decoding: str = "argmax"
    nat_remove_repeats: bool = False
    nat_extra_copies: float = 0.0
    nat_bf16: bool = False
    nat_onnx: str | None = None
    npd_samples: int = 0
    npd_k_best: bool = False
    npd_temperature: float = 1.0
    npd_max_tokens: int = 4096
    seed: int = 1
    lenpen: float = 1.0
    unkpen: float = 0.0

    def __post_init__(self) -> None:
        for name, valid, demand in (
            ("fertility_decoding", self.fertility_decoding in RULES, f"one of {', '.join(RULES)}"),
            ("nat_extra_copies", 0 <= self.nat_extra_copies <= 10, "between 0 and 10"),
            ("nat_onnx", self.nat_onnx in (None, *ONNX_PRECISIONS), " or ".join(ONNX_PRECISIONS)),
            ("npd_samples", 0 <= self.npd_samples <= MAX_SAMPLES, f"between 0 and {MAX_SAMPLES}"),
            ("npd_temperature", 0 < self.npd_temperature < math.inf, "above 0"),
            ("npd_max_tokens", self.npd_max_tokens > 0, "at least 1"),
        ):
            if not valid:
                flag = f"--{name.replace('_', '-')}"
                raise InputError(f"{flag} must be {demand}, got {getattr(self, name)}")
        if self.nat_onnx and self.nat_bf16:
            raise InputError("--nat-onnx has no bfloat16; leave out --nat-bf16")


def read_decoding(*sources: Any) -> Decoding:
    """From objects with attributes. The first that has a field decides it."""
    names = Decoding.__dataclass_fields__
    found = {n: getattr(s, n) for s in reversed(sources) for n in names if hasattr(s, n)}
    found["fertility_decoding"] = str(found.get("fertility_decoding", "argmax"))
    return Decoding(**found)


def check_teacher(decoding: Decoding, teacher: Any) -> None:
    if decoding.npd_samples and not teacher:
        raise InputError("--npd-samples needs a --teacher to rank the candidates")


def speed_up(model: Any, decoding: Decoding) -> Any:
    """Rebuild a student that will only decode, in place."""
    if not decoding.nat_onnx:
        return freeze(model, decoding.nat_bf16)
    backend = require("fairseq_ext.models.onnx.student", "onnx")
    return backend.compile_student(model, int8=decoding.nat_onnx == "int8")


def build_generator(decoding: Decoding, model: Any, teacher: Any) -> OnePassGenerator:
    student = {
        "model": model,
        "dictionary": model.decoder.dictionary,
        "rule": decoding.fertility_decoding,
        "lenpen": decoding.lenpen,
        "unkpen": decoding.unkpen,
        "remove_repeats": decoding.nat_remove_repeats,
        "extra_copies": decoding.nat_extra_copies,
    }
    if decoding.nat_onnx and not decoding.npd_samples:
        backend = require("fairseq_ext.generators.compiled", "onnx")
        return backend.one_pass(decoding.nat_onnx == "int8", **student)
    if not decoding.npd_samples:
        return OnePassGenerator(**student)
    sampling = Sampling(
        decoding.npd_samples,
        decoding.seed,
        decoding.npd_max_tokens,
        decoding.npd_k_best,
        decoding.npd_temperature,
    )
    return NoisyParallelGenerator(teacher, sampling, **student)
