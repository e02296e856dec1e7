"""The options for decoding with a student.

Each is declared here alone. The task's flags, the commands' flags, `Translator`'s keywords and an
export's settings all come from these fields.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import Field, dataclass, fields, replace
from typing import Any, Optional

from fairseq_ext.errors import InputError
from fairseq_ext.flags import check_flags, flag
from fairseq_ext.runtime.search.engine import Traits

logger = logging.getLogger(__name__)

MAX_SAMPLES = 1000
PRECISIONS = ("float32", "int8")
TEACHER_DICT_HELP = (
    "the teacher's dictionary, or a folder with its dict.LANG.txt "
    "(default: beside the checkpoint, else in its data folder)"
)
PLAIN_GPU_HELP = "on a GPU, do without CUDA graphs and Triton kernels"
_RULES = ("auto", "argmax", "average", "running")


def _option(
    default: object, text: str, demand: str, valid: Callable[[Any], bool], **more: object
) -> Any:
    return flag(default, text, demand=demand, valid=valid, **more)


def _switch(text: str, **more: object) -> Any:
    return _option(False, text, "true or false", lambda on: on in (None, False, True), **more)


def _is_number(value: float) -> bool:
    return not math.isnan(value)


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """Each field is named after its flag of `fairseq-generate`.

    A `stock` one is fairseq's own. An `engine` one is for checkpoints, so no export stores it.
    """

    fertility_decoding: str = flag(
        "auto",
        "how fertilities are chosen; auto is running for a student with a blank, and else argmax",
        choices=_RULES,
    )
    nat_remove_repeats: bool = _switch("drop each output token that repeats the one before")
    nat_extra_copies: float = _option(
        0.0,
        "more copies for each source token, for longer output",
        "between 0 and 10",
        lambda copies: 0 <= copies <= 10,
    )
    ngram_weight: Optional[float] = _option(
        None,
        "how strongly n-grams guide a student with a blank (0.3); 0 gives plain one pass",
        "between 0 and 10",
        lambda weight: weight is None or 0 <= weight <= 10,
    )
    verify: Optional[float] = _option(
        None,
        "let the teacher replace each token that is SLACK nats or more below its own best; 0 gives "
        "its greedy search, 3 is usual, and inf turns it off",
        "a slack of at least 0, such as 3",
        lambda slack: slack is None or (not isinstance(slack, bool) and slack >= 0),
        metavar="SLACK",
    )
    nat_bf16: bool = _switch(
        "decode in bfloat16, on a CPU that has those instructions", engine=True
    )
    nat_onnx: Optional[str] = flag(
        None,
        "decode on a CPU with ONNX Runtime, in float32 or int8",
        choices=PRECISIONS,
        engine=True,
    )
    plain_gpu: bool = _switch(PLAIN_GPU_HELP, engine=True)
    npd_samples: int = _option(
        0,
        "fertility sequences for noisy parallel decoding; 0 turns it off",
        f"between 0 and {MAX_SAMPLES}",
        lambda samples: samples in range(MAX_SAMPLES + 1),
    )
    npd_k_best: bool = _switch("take the likeliest fertility sequences in place of samples")
    npd_temperature: float = _option(
        1.0,
        "below 1, the samples stay closer to the likeliest",
        "above 0",
        lambda temperature: 0 < temperature < math.inf,
    )
    npd_max_tokens: int = _option(
        4096,
        "the most output tokens that are decoded or scored at once",
        "at least 1",
        lambda tokens: tokens >= 1,
    )
    seed: int = _option(1, "for NPD's samples", "a whole number", lambda n: n % 1 == 0, stock=True)
    lenpen: float = _option(
        1.0, "exponent of the length in NPD's scores", "a number", _is_number, stock=True
    )
    unkpen: float = _option(
        0.0, "taken from the unknown word's log-probability", "a number", _is_number, stock=True
    )

    def __post_init__(self) -> None:
        check_flags(self)
        if self.nat_onnx and self.nat_bf16:
            raise InputError("--nat-onnx has no bfloat16; leave out --nat-bf16")

    @property
    def slack(self) -> float | None:
        """That of `verify`, if the teacher has anything to do."""
        return None if self.verify is None or self.verify == math.inf else float(self.verify)

    @property
    def needs_teacher(self) -> str | None:
        """A flag that needs one, if any does."""
        return "--npd-samples" if self.npd_samples else None if self.slack is None else "--verify"

    def suiting(self, student: Traits) -> "Decoding":
        """With the student's own rule in place of `auto`. One with a blank has trained with it."""
        if self.fertility_decoding != "auto":
            return self
        return replace(self, fertility_decoding="running" if student.blank else "argmax")


OPTIONS: tuple[Field[Any], ...] = fields(Decoding)
SETTINGS = tuple(option for option in OPTIONS if not option.metadata.get("engine"))
"""The options that an export stores."""


def check_teacher(decoding: Decoding, teacher: object) -> None:
    if decoding.needs_teacher and not teacher:
        job = "rank the candidates" if decoding.npd_samples else "check the drafts"
        raise InputError(f"{decoding.needs_teacher} needs a --teacher to {job}")


def check_guide(decoding: Decoding, student: Traits, has_ngrams: bool) -> None:
    """A weight that was asked for must have an effect."""
    if decoding.ngram_weight and not student.blank:
        raise InputError("--ngram-weight needs a student with a blank, from --nat-spare-copies")
    if decoding.ngram_weight and not has_ngrams:
        raise InputError(
            "--ngram-weight needs n-grams, and this student has none; `fairseq-ext export` adds "
            "them, if its folder has the training text"
        )


def warn_of_numbers(decoding: Decoding, student: Traits) -> bool:
    """Warn, and return true, if this way to decode can change how often a token comes in a row."""
    lost = "cannot write a token twice in a row, so 1 000 000 may become 1 000"
    if student.blank and decoding.nat_extra_copies:
        logger.warning(
            "this student has its length stored, and may fill --nat-extra-copies with doubled "
            "tokens, even in numbers; leave the flag out"
        )
    elif student.spare_copies and not student.blank:
        logger.warning("this student has no blank and %s; train it on, to give it one", lost)
    elif decoding.nat_remove_repeats and not student.blank:
        logger.warning("with --nat-remove-repeats, a student %s; one with spare copies can", lost)
    else:
        return False
    return True
