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
_DATA_OR_CODE = re.compile(
    r"""
    [{}|\\\t=]                                  # signs that prose lacks
    | <[/!?a-zA-Z]                              # a tag
    | [a-zA-Z\d](_[a-zA-Z\d]|\(|\[)             # snake_case, a call or an index
    | ["']\s?:\s*["'\d\[a-z]                    # a quoted key and its value
    | \S,[^\s\d"'”’] | \d,\d{1,2}\b             # cells that are parted by bare commas
    | \d[a-zA-Z]+\d | \b0x\w                    # a hash or a hexadecimal number
    | [(\[;]\s*$ | [)\]"'\d],\s*$               # the end of a line of code
    | ://                                       # an address
    | ^(\s\s|\s?(\#|//|/\*|--|[\[(@$>)\]]))     # indentation, a comment, a bracket or a prompt
    | \b(SELECT|FROM|WHERE|INSERT|VALUES|UPDATE|JOIN|CREATE|ALTER)\b
    | ^[\W\d]*\d[\W\d]*$                        # only numbers and signs
    | ^(import|from|using|def|class|return)\s
    """,
    re.VERBOSE,
)
_FIELD = re.compile(r"[^\s:]+( [^\s:]+){0,2}:(\*\*)?( \S+){0,3}\s*$")
"""A label with a short value, as in a form or in YAML."""
_DEEP_INDENTATION = " " * 8  # A list item that is so far in is data, as in YAML.
_LONGEST_LINE = 2000  # A line's kind shows within so many characters.


def structured_spans(text: str) -> Iterator[Span]:
    """Yield the lines that are no prose. One in doubt counts as structured, which spares it."""
    in_code_block = False
    for match in _LINE.finditer(text):
        line = match[0][:_LONGEST_LINE]
        if _is_fence(line):
            in_code_block = not in_code_block
            yield Span(*match.span())
        elif in_code_block or _is_structured(_without_list_marker(line)):
            yield Span(*match.span())


def _is_fence(line: str) -> bool:
    """Whether a line opens or closes a block of code, and does not do both."""
    return _FENCE.match(line) is not None and line.count("```") != 2


def _without_list_marker(line: str) -> str:
    marker = LIST_ITEM.match(line)
    if marker is None or line.startswith(_DEEP_INDENTATION):
        return line
    return line[marker.end() :]


def _is_structured(line: str) -> bool:
    """Whether a line looks like data, code or layout. An empty one belongs to the prose."""
    if _LAYOUT.search(line):
        return True
    if not line.strip():
        return False
    if line.isascii() and not WRITING.search(line):
        return True
    return bool(_DATA_OR_CODE.search(line) or _FIELD.match(line) or RULED_LINE.fullmatch(line))
