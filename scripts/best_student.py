"""Print the checkpoint with the best validation BLEU: best_student.py CHECKPOINT..."""

import sys
from pathlib import Path

from fairseq_ext.checkpoints.reading import read_state


def validation_bleu(checkpoint: str) -> float:
    return read_state(Path(checkpoint))["extra_state"]["best"]


if __name__ == "__main__":
    print(max(sys.argv[1:], key=validation_bleu))
