"""Between raw text and token ids, without fairseq."""

import html
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain, filterfalse, repeat

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.files.text import clean_line
from fairseq_ext.tokenization.config import TokenizerConfig
from fairseq_ext.tokenization.frequency import frequency_ranks
from fairseq_ext.tokenization.joining import is_byte
from fairseq_ext.tokenization.languages import primary
from fairseq_ext.tokenization.special_ids import EOS, UNK
from fairseq_ext.tokenization.subwords import Subwords

logger = logging.getLogger(__name__)

_FEWEST_JUDGED = 50
_SKIPPED = 3  # The most characters between two pieces: a space, and any that were rewritten.


def describe_unknown(unknown: int, total: int, place: object) -> str:
    return (
        f"{unknown} of the {total} tokens ({100 * unknown / max(total, 1):.3g}%) in {place} are "
        "not in the dictionary, and are read as the unknown word <unk>"
    )


def encode(indices: Mapping[str, int], tokens: Iterable[str]) -> list[int]:
    """The tokens' ids and end-of-sentence. Text that spells a special symbol counts as unknown."""
    return [*[i if i > UNK else UNK for i in map(indices.get, tokens, repeat(UNK))], EOS]


class Moses:
    """Moses's tokeniser and its inverse, as fairseq's `--tokenizer moses` sets them up."""

    def __init__(self, config: TokenizerConfig, source_lang: str, target_lang: str) -> None:
        library = require("sacremoses")
        self._tokenizer = library.MosesTokenizer(primary(source_lang))
        self._detokenizer = library.MosesDetokenizer(primary(target_lang))
        self._dashes = not config.moses_no_dash_splits
        self._escape = not config.moses_no_escape

    def cut(self, line: str) -> str:
        return self._tokenizer.tokenize(line, self._dashes, return_str=True, escape=self._escape)

    def join(self, line: str) -> str:
        return self._detokenizer.detokenize(line.split())


def moses_mismatch(symbols: list[str], config: TokenizerConfig) -> str | None:
    """A message, if the source dictionary shows that its text was cut under other flags."""
    text = "\n".join(symbols)
    is_moses = config.tokenizer == "moses"
    has_dashes = "@-@" in text
    has_escapes = bool(re.search("&apos;|&quot;", text))
    if not (is_moses or has_dashes or has_escapes):
        return None
    given = {
        "--moses-no-dash-splits": config.moses_no_dash_splits,
        "--moses-no-escape": config.moses_no_escape,
    }
    signs = (has_dashes, r"\w-\w"), (has_escapes, "['\"]")
    wanted = {
        flag: not is_done and (is_given or bool(re.search(undone, text)))
        for (flag, is_given), (is_done, undone) in zip(given.items(), signs, strict=True)
    }
    if is_moses and wanted == given:
        return None
    flags = " ".join(["--tokenizer moses", *filter(wanted.get, wanted)])
    return f"the dictionary has Moses's tokens, and raw text needs exactly {flags}"


class Tokenizer:
    """A way to cut text, and the symbols of the two dictionaries in their order."""

    def __init__(
        self,
        subwords: Subwords,
        source: list[str],
        target: list[str],
        languages: tuple[str, str],
        config: TokenizerConfig | None = None,
        source_counts: Sequence[int] = (),
    ) -> None:
        """Without a `config`, the subwords take raw text."""
        self.subwords = subwords
        self.source = source
        self.target = target
        self.languages = languages
        self.source_counts = source_counts
        self._moses = Moses(config, *languages) if config and config.tokenizer == "moses" else None
        self._indices = {symbol: index for index, symbol in enumerate(source)}
        if config and (message := moses_mismatch(source, config)):
            logger.warning(message)  # A stored export still opens, and `space` takes cut text.

    @cached_property
    def source_ranks(self) -> list[int]:
        """For each source id, its place in the order of frequency."""
        return frequency_ranks(self.source, self.source_counts, self.subwords).tolist()

    def cut(self, line: str) -> list[str]:
        line = clean_line(line)
        return self.subwords.cut(self._moses.cut(line) if self._moses else line)

    def fit(self, pieces: list[str]) -> list[str]:
        """The result of `cut`, in pieces of the dictionary as far as that can be done."""
        return self.subwords.fit(pieces, self._indices)

    def encode(self, pieces: Iterable[str]) -> list[int]:
        return encode(self._indices, pieces)

    def knows(self, text: str) -> bool:
        """Whether the model reads all of the text, and none of it as bare bytes."""
        pieces = self.fit(self.cut(text))
        return bool(pieces) and UNK not in self.encode(pieces) and not any(map(is_byte, pieces))

    def locate(self, pieces: Iterable[str], text: str) -> list[tuple[int, int]]:
        """Where in a text its pieces start and end. One that does not show gets what comes next."""
        ranges = []
        done = 0
        for piece in map(self.subwords.surface, pieces):
            piece = html.unescape(piece).replace("@-@", "-") if self._moses else piece
            start = text.find(piece, done, done + len(piece) + _SKIPPED) if piece else -1
            if start < 0:
                start = done + text[done : done + 1].isspace()
                ranges.append((start, start + 1))
            else:
                ranges.append((start, done := start + len(piece)))
        return ranges

    def check(self, lines: list[list[str]], place: str) -> None:
        """Refuse results of `cut` with a share of unknown pieces that only a mismatch explains.

        Foreign characters are unknown to the subword model too, and so are no sign of a mismatch.
        """
        total = sum(map(len, lines))
        unknown = [*filterfalse(self._indices.__contains__, chain.from_iterable(lines))]
        if total >= _FEWEST_JUDGED and 2 * len(unknown) > total:
            strays = {*filter(self.subwords.has_learnt, unknown)}.difference(self.target)
            if 2 * sum(piece in strays for piece in unknown) > total:
                message = describe_unknown(len(unknown), total, place)
                path = self.subwords.path
                raise InputError(f"{message}; {path} does not belong to that dictionary")

    def text(self, tokens: Iterable[int], unknown: str = "<unk>") -> str:
        """Target ids as a sentence."""
        return self.join([self.target[t] if t > UNK else unknown for t in tokens if t >= UNK])

    def join(self, pieces: Iterable[str]) -> str:
        line = self.subwords.join(pieces)
        return self._moses.join(line) if self._moses else line
