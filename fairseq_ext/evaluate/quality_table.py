"""Printing the scores of `evaluate-mt`, as a table or as JSON."""

import json
from dataclasses import asdict

from tabulate import tabulate

from fairseq_ext.estimates import spread
from fairseq_ext.evaluate.formats import fitted
from fairseq_ext.evaluate.quality import Score, TranslationTest
from fairseq_ext.files.text import printable


def _table(scores: dict[str, Score], split: str, numbers: int, with_engines: bool) -> str:
    first = next(iter(scores.values()))
    speed = first.sentences_per_second
    rows = [
        {
            split: name,
            "BLEU": f"{score.bleu:.2f}",
            "± (BLEU)": None if score.bleu_margin is None else f"{score.bleu_margin:.2f}",
            "share": f"{score.bleu / first.bleu:.1%}" if first.bleu else "",
            "p (BLEU)": score.bleu_p and f"{score.bleu_p:.3f}",
            "tokenised": None if score.tokenized_bleu is None else f"{score.tokenized_bleu:.2f}",
            "chrF": f"{score.chrf:.2f}",
            "± (chrF)": None if score.chrf_margin is None else f"{score.chrf_margin:.2f}",
            "p (chrF)": score.chrf_p and f"{score.chrf_p:.3f}",
            "exact": f"{score.exact:.1%}",
            f"numbers (of {numbers})": f"{score.numbers or 0:.1%}" if numbers else None,
            "teacher's score": score.teacher_score and f"{score.teacher_score:.3f}",
            "repeats": f"{score.adjacent_repeats:.2%}",
            "sentences/s": (ours := score.sentences_per_second) and f"{ours:.0f}",
            "speed-up": ours and speed and f"{ours / speed:.1f}",
            "ms, one": (alone := score.single_seconds) and f"{1000 * alone:.1f}",
            "speed-up, one": alone
            and first.single_seconds
            and f"{first.single_seconds / alone:.1f}",
            "engine": score.engine if with_engines else None,
        }
        for name, score in scores.items()
    ]
    shown = [key for key in rows[0] if any(row[key] is not None for row in rows)]
    cells = (["" if row[key] is None else str(row[key]) for key in shown] for row in rows)
    return fitted([shown, *cells])


def print_json(test: TranslationTest, scores: dict[str, Score]) -> None:
    """Print one object with every row's figures and translations."""
    rows = [{"system": name, **asdict(score)} for name, score in scores.items()]
    about = {"signature": test.signature, "notes": test.notes}
    print(json.dumps(about | {"source_numbers": test.source_numbers, "rows": rows}))


def print_text(
    test: TranslationTest, scores: dict[str, Score], split: str, show: int | None
) -> None:
    """Print `show` examples, and then the table with its signatures and notes."""
    for line in spread(len(test.references), show) if show else ():
        texts = {"source": test.source(line), "reference": test.references[line]}
        texts |= {name: score.translations[line] for name, score in scores.items()}
        shown = ((printable(name), printable(text)) for name, text in texts.items())
        print(tabulate(shown, tablefmt="plain", disable_numparse=True), end="\n\n")
    signed = {name: score.signature for name, score in scores.items() if score.signature}
    print(_table(scores, split, test.source_numbers, with_engines=bool(signed)))
    print(test.signature)
    for name, signature in signed.items():
        print(printable(f"{name}: {signature}"))
    notes = [*test.notes, *(f"{name}, {n}" for name, one in scores.items() for n in one.notes)]
    for note in notes:
        print(printable(f"note: {note}"))
