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
    is_wanted = ctranslate2 != "auto"
    if ctranslate2 and (is_wanted or (len(teachers) == 1 and find_spec("ctranslate2"))):
        module = require("fairseq_ext.nat.teacher.ctranslate", "ctranslate2")
        precision = ctranslate2 if is_wanted else _usual_precision(placement)
        settings = placement.device, precision, beam, lenpen
        try:
            return module.TranslatorSearch(teachers[0], *settings)
        except module.NoGpuError as error:
            logger.info("CTranslate2 cannot use the GPU (%s), so fairseq's search runs", error)
        except module.UnsupportedError:
            if is_wanted:
                raise
            logger.info("CTranslate2 cannot run this teacher here, so fairseq's search runs")
    teachers = [teacher.to(*placement) for teacher in teachers]
    return BeamSearch(teachers, teachers[0].decoder.dictionary, beam, lenpen)


def _usual_precision(placement: Placement) -> str:
    """Choose CTranslate2's precision. It would overflow unnoticed, so float16 must be asked for."""
    if placement.device.type == "cpu":
        return "int8"
    return str(placement.dtype).removeprefix("torch.")
