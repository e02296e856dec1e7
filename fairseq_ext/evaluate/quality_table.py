"""The result of `evaluate-mt`, and its forms as text and as JSON."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from tabulate import tabulate

from fairseq_ext.estimates import evenly_spaced
from fairseq_ext.evaluate.formats import format_grid
from fairseq_ext.evaluate.quality import Example, Score
from fairseq_ext.files.display import printable

_Cells = dict[str, str | None]
"""A row's cells by their headings. A column is left out if it is None in every row."""


@dataclass
class QualityTable:
    """The scores of several ways to translate one split."""

    signature: str
    """That of sacreBLEU."""
    notes: list[str]
    """What a reader must know of all the scores."""
    source_numbers: int
    """How many numbers the sources hold."""
    scores: dict[str, Score]
    """The rows, by their names."""
    examples: list[Example] = field(default_factory=list)
    """Each line's source and reference. The JSON does not keep them."""

    def to_json(self) -> dict[str, Any]:
        return {
            "signature": self.signature,
            "notes": self.notes,
            "source_numbers": self.source_numbers,
            "rows": [{"system": name, **asdict(score)} for name, score in self.scores.items()],
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "QualityTable":
        """Read what `to_json` has written, in this release or an earlier one."""
        scores = {row["system"]: _read_score(row) for row in stored["rows"]}
        return cls(stored["signature"], stored["notes"], stored["source_numbers"], scores)

    def to_text(self, split: str, show: int | None) -> str:
        """Lay out `show` examples, and then the table with its signatures and notes."""
        lines = []
        if show:
            for line in evenly_spaced(len(self.examples), show):
                lines += [self._format_example(line), ""]
        lines += [self._format_figures(split), self.signature]
        for name, score in self.scores.items():
            if score.signature:
                lines.append(printable(f"{name}: {score.signature}"))
        for note in self.notes:
            lines.append(printable(f"note: {note}"))
        for name, score in self.scores.items():
            lines += [printable(f"note: {name}, {note}") for note in score.notes]
        return "\n".join(lines)

    def _format_example(self, line: int) -> str:
        example = self.examples[line]
        texts = {"source": example.source, "reference": example.reference}
        for name, score in self.scores.items():
            texts[name] = score.translations[line]
        rows = [(printable(name), printable(text)) for name, text in texts.items()]
        return tabulate(rows, tablefmt="plain", disable_numparse=True)

    def _format_figures(self, split: str) -> str:
        first = next(iter(self.scores.values()))
        has_other_models = any(score.signature for score in self.scores.values())
        rows = []
        for name, score in self.scores.items():
            cells: _Cells = {split: name}
            cells |= _quality_cells(score, first, self.source_numbers)
            cells |= _speed_cells(score, first)
            cells["engine"] = score.engine if has_other_models else None
            rows.append(cells)

        headings = [heading for heading in rows[0] if _has_column(rows, heading)]
        grid = [headings]
        for cells in rows:
            grid.append([cells[heading] or "" for heading in headings])
        return format_grid(grid)


def _read_score(row: dict[str, Any]) -> Score:
    """Read a stored row. The fields that its release lacked get their defaults."""
    names = [option.name for option in fields(Score)]
    score = Score(**{name: row[name] for name in names if name in row})
    if "engine" not in row and row["system"].startswith("teacher, "):
        # Before there was that field, the name had the engine: "teacher, SEARCH, ENGINE".
        search_and_engine = row["system"].removeprefix("teacher, ")
        score.engine = search_and_engine.partition(", ")[2] or None
    return score


def _has_column(rows: list[_Cells], heading: str) -> bool:
    return any(cells[heading] is not None for cells in rows)


def _quality_cells(score: Score, first: Score, source_numbers: int) -> _Cells:
    return {
        "BLEU": f"{score.bleu:.2f}",
        "± (BLEU)": _format_figure(score.bleu_margin, ".2f"),
        "share": f"{score.bleu / first.bleu:.1%}" if first.bleu else "",
        "p (BLEU)": _format_figure(score.bleu_p, ".3f"),
        "tokenised": _format_figure(score.tokenized_bleu, ".2f"),
        "chrF": f"{score.chrf:.2f}",
        "± (chrF)": _format_figure(score.chrf_margin, ".2f"),
        "p (chrF)": _format_figure(score.chrf_p, ".3f"),
        "exact": f"{score.exact:.1%}",
        f"numbers (of {source_numbers})": _format_figure(score.numbers, ".1%"),
        "teacher's score": _format_figure(score.teacher_score, ".3f"),
        "repeats": f"{score.adjacent_repeats:.2%}",
    }


def _speed_cells(score: Score, first: Score) -> _Cells:
    speed_up = _ratio(score.sentences_per_second, first.sentences_per_second)
    single_speed_up = _ratio(first.single_seconds, score.single_seconds)
    milliseconds = 1000 * score.single_seconds if score.single_seconds else None
    return {
        "sentences/s": _format_figure(score.sentences_per_second, ".0f"),
        "speed-up": _format_figure(speed_up, ".1f"),
        "ms, one": _format_figure(milliseconds, ".1f"),
        "speed-up, one": _format_figure(single_speed_up, ".1f"),
    }


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    if numerator and denominator:
        return numerator / denominator
    return None


def _format_figure(value: float | None, form: str) -> str | None:
    return None if value is None else format(value, form)
