"""Telling a Hugging Face translator its two languages, in whichever way it wants them."""

import re
from typing import Any, NamedTuple

from fairseq_ext.hf.translators.language_codes import (
    check_related,
    choose_code,
    is_one_language,
    usual_code,
)
from fairseq_ext.tokenization.languages import CODE, UNNAMED

_NLLB_CODE = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}")
_T5_TASK = re.compile(r"translation_(\w+)_to_(\w+)")


class Direction(NamedTuple):
    source_lang: str
    """As the user gave it, or else as the model has it."""
    target_lang: str
    prefix: str = ""
    """Text for the start of each source, such as `>>fra<<` or `translate English to German: `."""
    target_token: int | None = None
    """The language token with which each translation begins."""


def choose_direction(
    name: str, config: Any, tokenizer: Any, source: str | None, target: str | None
) -> Direction:
    """Find how to ask a model for a direction, and set a multilingual tokenizer to it."""
    if codes := _language_tokens(tokenizer):
        tokenizer.src_lang = choose_code(name, "-s", source, codes)
        tokenizer.tgt_lang = choose_code(name, "-t", target, codes)
        return Direction(str(source), str(target), "", codes[tokenizer.tgt_lang])
    tasks = (getattr(config, "task_specific_params", None) or {}).items()
    prefixes = {m.groups(): x.get("prefix", "") for k, x in tasks if (m := _T5_TASK.fullmatch(k))}
    if prefixes:
        own = choose_code(name, "-s", source, {pair[0] for pair in prefixes})
        other = choose_code(name, "-t", target, {pair[1] for pair in prefixes if pair[0] == own})
        return Direction(source or own, target or other, prefixes[own, other])
    return _stated_direction(name, tokenizer, source, target)


def _stated_direction(
    name: str, tokenizer: Any, source: str | None, target: str | None
) -> Direction:
    """The direction of a model whose tokenizer may name its languages, as a Marian's does."""
    own_source = getattr(tokenizer, "source_lang", None) or ""
    own_target = getattr(tokenizer, "target_lang", None) or ""
    if source and source not in UNNAMED and is_one_language(own_source):
        check_related(name, "-s", source, own_source)

    prefix = ""
    targets = [code[2:-2] for code in getattr(tokenizer, "supported_language_codes", ())]
    if targets:
        own_target = choose_code(name, "-t", target, targets)
        prefix = f">>{own_target}<<"
    elif target not in UNNAMED and is_one_language(own_target):
        choose_code(name, "-t", target, [own_target])

    source_name = usual_code(own_source) if CODE.fullmatch(own_source) else UNNAMED[0]
    target_name = usual_code(own_target) if CODE.fullmatch(own_target) else UNNAMED[1]
    if source_name == target_name:
        source_name, target_name = UNNAMED
    return Direction(source or source_name, target or target_name, prefix)


def _language_tokens(tokenizer: Any) -> dict[str, int]:
    if not hasattr(tokenizer, "src_lang"):
        return {}
    added = tokenizer.get_added_vocab().items()
    codes = {token: number for token, number in added if _NLLB_CODE.fullmatch(token)}
    return getattr(tokenizer, "lang_code_to_id", codes)


def marker_tokens(tokenizer: Any) -> set[int]:
    """The tokens that are no text."""
    markers = tokenizer.convert_tokens_to_ids(getattr(tokenizer, "supported_language_codes", []))
    return {*tokenizer.all_special_ids, *_language_tokens(tokenizer).values(), *markers}
