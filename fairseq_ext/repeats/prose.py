"""Telling prose from structured text, such as JSON, tables and code, which repeats rightly."""

import re
from collections.abc import Iterator

from fairseq_ext.repeats.loops import Span

_LINE = re.compile(r"[^\n]*\n?")
_FENCE = re.compile(r"\s*(```|~~~)")
_LIST_ITEM = re.compile(r"\s*([-*•+]|\d+[.)]|[a-z][.)])\s+")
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
_LONGEST = 2000  # A line's kind shows within so many characters.


def structured_spans(text: str) -> Iterator[Span]:
    """The lines that are no prose. One in doubt counts as structured, which spares it."""
    is_fenced = False
    for found in _LINE.finditer(text):
        line = found[0][:_LONGEST]
        is_fence = bool(_FENCE.match(line)) and line.count("```") != 2
        is_fenced ^= is_fence
        if item := _LIST_ITEM.match(line):
            line = line[item.end() :]
        is_structured = line.strip() and (_STRUCTURED.search(line) or _FIELD.match(line))
        if is_fence or is_fenced or is_structured:
            yield Span(*found.span())
