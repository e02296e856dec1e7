"""`--nat-rich-inputs`: more for the decoder to start from than copied embeddings."""

import torch
from torch import Tensor, nn

from fairseq_ext.transformer.kernels import Kernels

PLACES = 4  # Copies to either side are counted as 0, 1, 2 or more.


class RichInputs(nn.Module):
    """What a copied embedding cannot tell: its context, and which of its token's copies it is."""

    def __init__(self, source_width: int, width: int) -> None:
        super().__init__()
        self.state = nn.Linear(source_width, width, bias=False)
        self.place = nn.Embedding(PLACES**2, width)
        nn.init.normal_(self.place.weight, std=0.5)

    def forward(
        self, states: Tensor, fertilities: Tensor, copied: Tensor, kernels: Kernels
    ) -> Tensor:
        """
        Args:
            states: [batch, target, encoder width], of the copied tokens.
            fertilities: [batch, source]
            copied: [batch, target] source positions.
        """
        return kernels.linear(states, self.state) + self.place(copy_places(fertilities, copied))


def copy_places(fertilities: Tensor, copied: Tensor) -> Tensor:
    """[batch, target] classes, by how many copies of the same token come before and after."""
    position = torch.arange(copied.size(1), device=copied.device)
    after = fertilities.cumsum(dim=1).gather(1, copied) - 1 - position
    before = fertilities.gather(1, copied) - 1 - after
    before, after = (count.clamp(0, PLACES - 1) for count in (before, after))
    return before * PLACES + after
