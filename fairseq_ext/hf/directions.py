"""Telling a Hugging Face translator its two languages, in whichever way it wants them."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.languages import CODE, UNNAMED

_NLLB_CODE = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}")
_T5_TASK = re.compile(r"translation_(\w+)_to_(\w+)")
_LISTED = 8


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
    """A multilingual tokenizer is also set to it."""
    if codes := _language_tokens(tokenizer):
        tokenizer.src_lang = _choose(name, "-s", source, codes)
        tokenizer.tgt_lang = _choose(name, "-t", target, codes)
        return Direction(str(source), str(target), "", codes[tokenizer.tgt_lang])
    tasks = (getattr(config, "task_specific_params", None) or {}).items()
    prefixes = {m.groups(): x.get("prefix", "") for k, x in tasks if (m := _T5_TASK.fullmatch(k))}
    if prefixes:
        own = _choose(name, "-s", source, {pair[0] for pair in prefixes})
        other = _choose(name, "-t", target, {pair[1] for pair in prefixes if pair[0] == own})
        return Direction(source or own, target or other, prefixes[own, other])
    stated = [getattr(tokenizer, f"{side}_lang", None) or "" for side in ("source", "target")]
    targets = [code[2:-2] for code in getattr(tokenizer, "supported_language_codes", ())]
    prefix = ""
    if targets:
        stated[1] = _choose(name, "-t", target, targets)
        prefix = f">>{stated[1]}<<"
    for flag, given, own in zip(("-s", "-t"), (source, target), stated, strict=True):
        if len(own) == 2:  # A longer code may be that of a group of languages.
            _choose(name, flag, given, [own])
    named = [_language(own)[0] if CODE.fullmatch(own) else None for own in stated]
    if named[0] == named[1]:
        named = [None, None]
    return Direction(source or named[0] or UNNAMED[0], target or named[1] or UNNAMED[1], prefix)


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


def _choose(name: str, flag: str, given: str | None, codes: Collection[str]) -> str:
    """The model's own code for a language: `de` may be `de_DE` or `deu_Latn` there."""
    if given and given in codes:
        return given
    found = [code for code in codes if given is None or _language(code) == _language(given)]
    if len(found) == 1:
        return found[0]
    listed = sorted(found or codes, key=lambda code: (code[:1] != (given or "")[:1], code))
    offer, more = ", ".join(listed[:_LISTED]), len(listed[_LISTED:])
    offer += f" and {more} more" if more else ""
    problem = f"needs {flag}" if given is None else f"has no single language for {flag} {given}"
    raise InputError(f"'{name}' {problem}; it offers {offer}")


def _language(code: str) -> tuple[str, str | None]:
    """A language and its script, however the code spells them."""
    library = require("langcodes", "hf")
    try:
        language = library.Language.get(code).prefer_macrolanguage()
    except library.LanguageTagError:
        return code, None
    return language.language, language.maximize().script
