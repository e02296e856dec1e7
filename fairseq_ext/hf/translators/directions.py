"""Telling a Hugging Face translator its two languages, in whichever way it wants them.

The user may spell a language in any usual way, and the model's own code for it is found.
"""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple, NoReturn

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.hf.pretrained import Config, HfTokenizer
from fairseq_ext.tokenization.languages import LANGUAGE_CODE, UNNAMED_LANGUAGES

_NLLB_CODE = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}")
_T5_TASK = re.compile(r"translation_(?P<source>\w+)_to_(?P<target>\w+)")
_LISTED_CODES = 8  # The most that an error offers.
_NONSTANDARD = {
    "pob": "pt-BR",
    "pb": "pt-BR",
    "zhs": "zh-Hans",
    "zht": "zh-Hant",
    "jap": "ja",
    "jp": "ja",
    "ns": "nso",
}
"""Codes of OPUS and M2M100 that are in no standard."""
_STANDS_FOR = {"nb": "no", "pbt": "ps", "quy": "qu", "fuv": "ff", "azb": "az", "ckb": "ku"}
"""Languages that people ask for by the code of their macrolanguage, beside those of `langcodes`."""
_SAME_SCRIPT = {"Hang": "Kore"}


class Direction(NamedTuple):
    """A translator's two languages, and how it is told them.

    Its `repr` is part of the key under which a stopped translation is resumed.
    """

    source_lang: str
    """The code as the user gave it, or else as the model has it."""
    target_lang: str
    prefix: str = ""
    """Text for the start of each source, such as `>>fra<<` or `translate English to German: `."""
    target_token: int | None = None
    """The language token with which each translation begins."""

    @property
    def languages(self) -> tuple[str, str]:
        return self.source_lang, self.target_lang


def choose_direction(
    name: str, config: Config, tokenizer: HfTokenizer, source: str | None, target: str | None
) -> Direction:
    """Find how to ask a model for a direction, and set a multilingual tokenizer to it."""
    language_tokens = _language_tokens(tokenizer)
    if language_tokens:
        tokenizer.src_lang = _choose_code(name, "-s", source, language_tokens)
        tokenizer.tgt_lang = _choose_code(name, "-t", target, language_tokens)
        return Direction(str(source), str(target), target_token=language_tokens[tokenizer.tgt_lang])

    prefixes = _t5_prefixes(config)
    if prefixes:
        own_source = _choose_code(name, "-s", source, prefixes)
        own_target = _choose_code(name, "-t", target, prefixes[own_source])
        prefix = prefixes[own_source][own_target]
        return Direction(source or own_source, target or own_target, prefix)

    return _stated_direction(name, tokenizer, source, target)


def marker_tokens(tokenizer: HfTokenizer) -> set[int]:
    """Return the tokens that are no text: the special ones, and those that name a language."""
    markers = set(tokenizer.all_special_ids)
    markers.update(_language_tokens(tokenizer).values())
    markers.update(tokenizer.convert_tokens_to_ids(_marian_prefixes(tokenizer)))
    return markers


def _language_tokens(tokenizer: HfTokenizer) -> dict[str, int]:
    """Return the token of each language code of a multilingual tokenizer. Others have none."""
    if not hasattr(tokenizer, "src_lang"):
        return {}
    if hasattr(tokenizer, "lang_code_to_id"):
        return tokenizer.lang_code_to_id
    added_tokens = tokenizer.get_added_vocab()
    return {code: token for code, token in added_tokens.items() if _NLLB_CODE.fullmatch(code)}


def _t5_prefixes(config: Config) -> dict[str, dict[str, str]]:
    """Return the prefixes of a T5's translation tasks, by source and then by target language."""
    tasks = getattr(config, "task_specific_params", None) or {}
    prefixes: dict[str, dict[str, str]] = {}
    for name, settings in tasks.items():
        task = _T5_TASK.fullmatch(name)
        if task:
            by_target = prefixes.setdefault(task["source"], {})
            by_target[task["target"]] = settings.get("prefix", "")
    return prefixes


def _marian_prefixes(tokenizer: HfTokenizer) -> list[str]:
    """Return the tokens, such as `>>fra<<`, that choose among a Marian's target languages."""
    return getattr(tokenizer, "supported_language_codes", [])


def _stated_direction(
    name: str, tokenizer: HfTokenizer, source: str | None, target: str | None
) -> Direction:
    """Return the direction of a model whose tokenizer may name its languages, as Marian's does."""
    own_source = getattr(tokenizer, "source_lang", None) or ""
    own_target = getattr(tokenizer, "target_lang", None) or ""
    if source and source not in UNNAMED_LANGUAGES and _is_one_language(own_source):
        _check_related(name, "-s", source, own_source)

    prefix = ""
    targets = [token.removeprefix(">>").removesuffix("<<") for token in _marian_prefixes(tokenizer)]
    if targets:
        own_target = _choose_code(name, "-t", target, targets)
        prefix = f">>{own_target}<<"
    elif target not in UNNAMED_LANGUAGES and _is_one_language(own_target):
        _choose_code(name, "-t", target, [own_target])  # It refuses any other language.

    unnamed_source, unnamed_target = UNNAMED_LANGUAGES
    source_name = _usual_code(own_source) if LANGUAGE_CODE.fullmatch(own_source) else unnamed_source
    target_name = _usual_code(own_target) if LANGUAGE_CODE.fullmatch(own_target) else unnamed_target
    if source_name == target_name:
        source_name = unnamed_source
        target_name = unnamed_target
    return Direction(source or source_name, target or target_name, prefix)


class _Tag(NamedTuple):
    """What a language code means."""

    language: str
    usual: str
    """The wider code that commonly means this language, such as `ar` for `arb`; else its own."""
    family: str
    """Its macrolanguage, such as `no` for `nn`; else its own code."""
    script: str | None = None
    """The script that the code names, or else the likeliest."""
    names_script: bool = False
    region: str | None = None


def _choose_code(model: str, flag: str, given: str | None, codes: Collection[str]) -> str:
    """Return the one of a model's codes that means `given`: `de` finds `de_DE` or `deu_Latn`.

    If none or several do, the error lists the nearest.
    """
    found = list(codes) if given is None else _matching_codes(given, codes)
    if len(found) != 1:
        _refuse(model, flag, given, found or codes)
    return found[0]


def _check_related(model: str, flag: str, given: str, own: str) -> None:
    """Refuse a language that is not the model's `own`, in any script or of the same family."""
    if not _are_related(_parse_code(given), _parse_code(own)):
        _refuse(model, flag, given, [own])


def _is_one_language(code: str) -> bool:
    """Whether a code surely names a language, as `de` and `deu` do, and not a group like `gem`."""
    if len(code) == 3:
        return len(_parse_code(code).usual) == 2
    return len(code) == 2


def _usual_code(code: str) -> str:
    """Return the shortest standard code of a language, which names its files: `de` for `deu`."""
    langcodes = require("langcodes", "hf")
    try:
        return langcodes.Language.get(code).prefer_macrolanguage().language
    except langcodes.LanguageTagError:
        return code


def _matching_codes(given: str, codes: Collection[str]) -> list[str]:
    """Return the codes that fit best, by language, then script, then region."""
    for spelling in (given, given.replace("-", "_")):
        if spelling in codes:
            return [spelling]
    wanted = _parse_code(given)
    tags = {code: _parse_code(code) for code in codes}
    found = [code for code in codes if _is_same_language(tags[code], wanted)]
    if wanted.names_script or wanted.region:
        found = [code for code in found if tags[code].script == wanted.script]
    preferences: list[Callable[[_Tag], bool]] = [
        lambda tag: tag.script == wanted.script,
        lambda tag: tag.region == wanted.region,
        lambda tag: tag.region is None,
        lambda tag: tag.names_script,
        lambda tag: tag.language == wanted.language,
    ]
    for is_preferred in preferences:
        preferred = [code for code in found if is_preferred(tags[code])]
        if preferred:
            found = preferred
    return found


def _is_same_language(first: _Tag, second: _Tag) -> bool:
    return first.language in (second.language, second.usual) or first.usual == second.language


def _are_related(first: _Tag, second: _Tag) -> bool:
    return first.usual == second.usual or first.family == second.family


def _parse_code(code: str) -> _Tag:
    langcodes = require("langcodes", "hf")
    standard_code = _NONSTANDARD.get(code.lower(), code)
    try:
        tag = langcodes.Language.get(standard_code)
    except langcodes.LanguageTagError:
        return _Tag(language=code, usual=code, family=code)
    if tag.extlangs:  # `ar-arz` is `arz`.
        tag = tag.update_dict({"language": tag.extlangs[0], "extlangs": None})
    script = tag.maximize().script
    return _Tag(
        language=tag.language,
        usual=_STANDS_FOR.get(tag.language, tag.prefer_macrolanguage().language),
        family=langcodes.data_dicts.MACROLANGUAGES.get(tag.language, tag.language),
        script=_SAME_SCRIPT.get(script, script),
        names_script=tag.script is not None,
        region=tag.territory,
    )


def _refuse(model: str, flag: str, given: str | None, codes: Collection[str]) -> NoReturn:
    """Raise an error that lists the codes of related languages, or else some of all."""
    listed = sorted(codes)
    problem = f"needs {flag}"
    if given is not None:
        problem = f"has no single language for {flag} {given}"
        related = [code for code in listed if _are_related(_parse_code(code), _parse_code(given))]
        if related:
            listed = related
        same_initial = [code for code in listed if code[:1] == given[:1]]
        listed = same_initial + [code for code in listed if code not in same_initial]
    offer = ", ".join(listed[:_LISTED_CODES])
    if len(listed) > _LISTED_CODES:
        offer += f" and {len(listed) - _LISTED_CODES} more"
    raise InputError(f"'{model}' {problem}; it offers {offer}")
