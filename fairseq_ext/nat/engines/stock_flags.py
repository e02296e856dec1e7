"""The decoding flags of `fairseq-generate` that a one-pass model cannot follow."""

import logging

from fairseq.dataclass.configs import GenerationConfig

from fairseq_ext.errors import InputError
from fairseq_ext.flags import flag_of

logger = logging.getLogger(__name__)

_REFUSED = ("score_reference", "sampling", "lm_path", "no_repeat_ngram_size")
_IDLE = (
    *("beam", "max_len_a", "max_len_b", "min_len", "match_source_len", "unnormalized"),
    *("temperature", "sampling_topk", "sampling_topp", "retain_dropout"),
    *("diverse_beam_groups", "diversity_rate"),
    *("iter_decode_with_beam", "iter_decode_with_external_reranker"),
)


def check_stock_flags(args: object, warned: set[str]) -> None:
    """Refuse those that ask for another kind of result, and warn once of each of the others."""
    for name in _REFUSED:
        if getattr(args, name, None):
            raise InputError(f"a one-pass model does not support {flag_of(name)}")
    if getattr(args, "print_alignment", None) == "soft":
        raise InputError("a one-pass model has only hard alignments; use --print-alignment hard")
    for name in _IDLE:
        value = getattr(args, name, None)
        default = getattr(GenerationConfig, name)
        if value not in (None, default) and (name, value) != ("beam", 1) and name not in warned:
            warned.add(name)
            logger.warning(
                "%s has no effect on a one-pass model; its own search is --npd-samples",
                flag_of(name),
            )
