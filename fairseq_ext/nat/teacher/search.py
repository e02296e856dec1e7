"""A teacher's own search: fairseq's, or CTranslate2's."""

import logging
from importlib.util import find_spec

from fairseq_ext.checkpoints.placement import Placement
from fairseq_ext.extras import require
from fairseq_ext.nat.engines.generator import BeamSearch
from fairseq_ext.nat.teacher.model import Teacher
from fairseq_ext.runtime.batching import System

logger = logging.getLogger(__name__)


def teacher_search(
    teachers: list[Teacher],
    placement: Placement,
    ctranslate2: str | None,
    beam: int,
    lenpen: float = 1.0,
) -> System:
    """Build the beam search of a teacher or an ensemble. It moves and changes the teachers.

    `ctranslate2` is a precision, or `auto` to use that library wherever it can run the teacher:
    in int8 on a CPU, and else in the placement's precision.
    """
    if ctranslate2 == "auto":
        try_ctranslate2 = len(teachers) == 1 and find_spec("ctranslate2") is not None
    else:
        try_ctranslate2 = bool(ctranslate2)
    if try_ctranslate2:
        precision = None if ctranslate2 == "auto" else ctranslate2
        search = _try_ctranslate2(teachers[0], placement, precision, beam, lenpen)
        if search is not None:
            return search
    device, dtype = placement
    teachers = [teacher.to(device, dtype) for teacher in teachers]
    return BeamSearch(teachers, teachers[0].decoder.dictionary, beam, lenpen)


def _try_ctranslate2(
    teacher: Teacher, placement: Placement, asked_precision: str | None, beam: int, lenpen: float
) -> System | None:
    """Build CTranslate2's search, or log why fairseq's has to run and return None.

    If the user has asked for a precision, a teacher that cannot run in it is an error.
    """
    ctranslate = require("fairseq_ext.nat.teacher.ctranslate", "ctranslate2")
    precision = asked_precision or _usual_precision(placement)
    try:
        return ctranslate.TranslatorSearch(teacher, placement.device, precision, beam, lenpen)
    except ctranslate.NoGpuError as error:
        logger.info("CTranslate2 cannot use the GPU (%s), so fairseq's search runs", error)
    except ctranslate.UnsupportedError:
        if asked_precision:
            raise
        logger.info("CTranslate2 cannot run this teacher here, so fairseq's search runs")
    return None


def _usual_precision(placement: Placement) -> str:
    """Choose CTranslate2's precision. It would overflow unnoticed, so float16 must be asked for."""
    if placement.device.type == "cpu":
        return "int8"
    return str(placement.dtype).removeprefix("torch.")
