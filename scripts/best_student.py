"""Print the checkpoint with the best validation BLEU: best_student.py CHECKPOINT..."""

import sys
from pathlib import Path

from fairseq_ext.checkpoints.reading import read_state

print(max(sys.argv[1:], key=lambda path: read_state(Path(path))["extra_state"]["best"]))
