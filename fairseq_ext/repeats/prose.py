"""Telling prose from structured text, such as JSON, tables and code, which repeats rightly."""

import re
from collections.abc import Iterator

from fairseq_ext.repeats.words import RULING_SIGNS, WRITING, Span

_LINE = re.compile(r"[^\n]*\n?")
_FENCE = re.compile(r"\s*(```|~~~)")
LIST_ITEM = re.compile(r"\s*([-*•+]|\d+[.)]|[a-z][.)])\s+")
RULED_LINE = re.compile(rf"[\s{RULING_SIGNS}]+")
_LAYOUT = re.compile(rf"(?P<sign>[ {RULING_SIGNS}])(?P=sign){{3}}|[\u2500-\u259f]")
"""Indentation, the padding of a column, a ruler, a row of dots, or part of a drawn box."""
_STRUCTURED = re.compile(
    r"""[{}|\\\t=] | <[/!?a-zA-Z] | [a-zA-Z\d](_[a-zA-Z\d]|\(|\[) | ["']\s?:\s*["'\d\[a-z]
    | \S,[^\s\d"'”’] | \d,\d{1,2}\b | \d[a-zA-Z]+\d | \b0x\w
    | [(\[;]\s*$ | [)\]"'\d],\s*$ | ://
    | ^(\s\s|\s?(\#|//|/\*|--|[\[(@$>)\]]))
    | \b(SELECT|FROM|WHERE|INSERT|VALUES|UPDATE|JOIN|CREATE|ALTER)\b
    | ^[\W\d]*\d[\W\d]*$
    | ^(import|from|using|def|class|return)\s""",
    re.VERBOSE,
)
_FIELD = re.compile(r"[^\s:]+( [^\s:]+){0,2}:(\*\*)?( \S+){0,3}\s*$")
"""A label with a short value, as in a form or in YAML."""
_DEEP_INDENTATION = " " * 8  # A list item that is so far in is data, as in YAML.
_LONGEST = 2000  # A line's kind shows within so many characters.


def structured_spans(text: str) -> Iterator[Span]:
    """The lines that are no prose. One in doubt counts as structured, which spares it."""
    is_fenced = False
    for found in _LINE.finditer(text):
        line = found[0][:_LONGEST]
        is_fence = bool(_FENCE.match(line)) and line.count("```") != 2
        is_fenced ^= is_fence
        item = LIST_ITEM.match(line)
        if item and not line.startswith(_DEEP_INDENTATION):
            line = line[item.end() :]
        if is_fence or is_fenced or _is_structured(line):
            yield Span(*found.span())


def _is_structured(line: str) -> bool:
    """Whether a line looks like data, code or layout. An empty one belongs to the prose."""
    if _LAYOUT.search(line):
        return True
    if not line.strip():
        return False
    if line.isascii() and not WRITING.search(line):
        return True
    return bool(_STRUCTURED.search(line) or _FIELD.match(line) or RULED_LINE.fullmatch(line))
