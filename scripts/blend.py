"""Mix two checkpoints' weights: blend.py FIRST SECOND SHARE OUT, with SHARE the second's part."""

import sys
from pathlib import Path

import torch

import fairseq_ext  # noqa: F401  # It lets torch load fairseq's checkpoints safely.

first, second = (torch.load(path, "cpu", weights_only=True) for path in sys.argv[1:3])
for name, weight in first["model"].items():
    second["model"][name] = weight.lerp(second["model"][name], float(sys.argv[3]))
second["last_optimizer_state"] = None
out = Path(sys.argv[4])
out.parent.mkdir(parents=True, exist_ok=True)
torch.save(second, out)
