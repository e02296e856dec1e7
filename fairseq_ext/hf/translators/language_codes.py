"""Finding a translator's own code for a language, however the user spells it."""

from collections.abc import Callable, Collection
from typing import NamedTuple, NoReturn

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require

_LISTED = 8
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


class _Tag(NamedTuple):
    """What a language code means."""

    language: str
    usual: str
    """The wider code that commonly means this language, such as `ar` for `arb`; else its own."""
    family: str
    """Its macrolanguage, such as `no` for `nn`; else its own code."""
    script: str | None = None
    """The one that the code names, or else the likeliest."""
    names_script: bool = False
    region: str | None = None


def choose_code(model: str, flag: str, given: str | None, codes: Collection[str]) -> str:
    """Return the one of a model's codes that means `given`: `de` finds `de_DE` or `deu_Latn`.

    If none or several do, the error lists the nearest.
    """
    found = list(codes) if given is None else _matching_codes(given, codes)
    if len(found) != 1:
        _refuse(model, flag, given, found or codes)
    return found[0]


def check_related(model: str, flag: str, given: str, own: str) -> None:
    """Refuse a language that is not the model's `own`, in any script or of the same family."""
    if not _are_related(_parse(given), _parse(own)):
        _refuse(model, flag, given, [own])


def is_one_language(code: str) -> bool:
    """Whether a code surely names a language, as `de` and `deu` do, and not a group like `gem`."""
    return len(code) == 2 or (len(code) == 3 and len(_parse(code).usual) == 2)


def usual_code(code: str) -> str:
    """The shortest standard code of a language, which names its files: `de` for `deu`."""
    library = require("langcodes", "hf")
    try:
        return library.Language.get(code).prefer_macrolanguage().language
    except library.LanguageTagError:
        return code


def _matching_codes(given: str, codes: Collection[str]) -> list[str]:
    """The codes that fit best, by language, then script, then region."""
    for spelling in (given, given.replace("-", "_")):
        if spelling in codes:
            return [spelling]
    wanted = _parse(given)
    tags = {code: _parse(code) for code in codes}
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
        found = [code for code in found if is_preferred(tags[code])] or found
    return found


def _is_same_language(first: _Tag, second: _Tag) -> bool:
    return first.language in (second.language, second.usual) or first.usual == second.language


def _are_related(first: _Tag, second: _Tag) -> bool:
    return first.usual == second.usual or first.family == second.family


def _parse(code: str) -> _Tag:
    library = require("langcodes", "hf")
    try:
        tag = library.Language.get(_NONSTANDARD.get(code.lower(), code))
    except library.LanguageTagError:
        return _Tag(code, code, code)
    if tag.extlangs:  # `ar-arz` is `arz`.
        tag = tag.update_dict({"language": tag.extlangs[0], "extlangs": None})
    script = tag.maximize().script
    return _Tag(
        language=tag.language,
        usual=_STANDS_FOR.get(tag.language, tag.prefer_macrolanguage().language),
        family=library.data_dicts.MACROLANGUAGES.get(tag.language, tag.language),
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
        related = [code for code in listed if _are_related(_parse(code), _parse(given))]
        listed = related or listed
        listed.sort(key=lambda code: code[:1] != given[:1])
    offer = ", ".join(listed[:_LISTED])
    if len(listed) > _LISTED:
        offer += f" and {len(listed) - _LISTED} more"
    raise InputError(f"'{model}' {problem}; it offers {offer}")
