"""BLEU against speed, from the table of `translation.py`. Each system has its fastest setting."""

from pathlib import Path
from typing import Any

from fairseq_ext.evaluate.frontier import Frontier, Point

MODELS = [
    {
        "CTranslate2, beam": "teacher, beam 4, CTranslate2",
        "CTranslate2, greedy": "teacher, greedy, CTranslate2",
    },
    {
        "shallow student, beam": "one decoder layer, beam 4, CTranslate2",
        "shallow student, greedy": "one decoder layer, greedy, CTranslate2",
    },
    {"NPD 10,": "our student, NPD 10", "one pass": "our student, one pass"},
    {
        "fast student, ONNX": "our fast student, guided",
        "fast student, unguided": "our fast student, unguided",
        "fast student, verified": "our fast student, verified",
    },
]
"""For each model, the labels of its systems, by the start of their rows' names."""


def plot_frontier(table: list[dict[str, Any]], image: Path) -> None:
    with Frontier(image).drawing() as curves:
        for systems in MODELS:
            points = []
            for start, label in systems.items():
                rows = [row for row in table if row["engine"].startswith(start)]
                if rows:
                    points.append(fastest(label, rows))
            if points:
                curves.append(points)


def fastest(label: str, rows: list[dict[str, Any]]) -> Point:
    """Take a system's best speed of each kind, and the BLEU of its fastest row in batches."""
    batched = max(rows, key=lambda row: row["sentences/s, batches"])
    alone = 1000 / min(row["ms, one sentence"] for row in rows)
    return Point(label, batched["BLEU"], alone, batched["sentences/s, batches"])
