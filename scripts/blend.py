"""Mix two checkpoints' weights: blend.py FIRST SECOND SHARE OUT, with SHARE the second's part."""

import sys
from pathlib import Path

import torch

import fairseq_ext  # noqa: F401  # It lets torch load fairseq's checkpoints safely.


def blend_checkpoints(first: Path, second: Path, share: float, out: Path) -> None:
    """Write the second checkpoint with the mixed weights, and without its optimizer's state."""
    first_weights = torch.load(first, "cpu", weights_only=True)["model"]
    checkpoint = torch.load(second, "cpu", weights_only=True)
    weights = checkpoint["model"]
    for name, first_weight in first_weights.items():
        weights[name] = first_weight.lerp(weights[name], share)
    checkpoint["last_optimizer_state"] = None
    out.parent.mkdir(parents=True, exist_ok=True)
    torch.save(checkpoint, out)


def main() -> None:
    first, second, share, out = sys.argv[1:]
    blend_checkpoints(Path(first), Path(second), float(share), Path(out))


if __name__ == "__main__":
    main()
