"""`--nat-shortlist`: decoding with only the tokens that the student has been taught to write."""

import torch
from fairseq.data import Dictionary
from torch import Tensor, nn

_BLOCK = 64  # `blocked_argmax` needs a length with many divisors.


class Shortlist(nn.Module):
    """A joint dictionary holds many tokens that only the source language has."""

    taught: Tensor
    """[vocabulary], above 0 for the tokens of the training targets. So a mean is a union."""
    tokens: Tensor
    """[listed], rising, and so with the special symbols first. All, until some are taught."""
    columns: Tensor
    """[vocabulary], each listed token's place in `tokens`."""

    def __init__(self, dictionary: Dictionary) -> None:
        super().__init__()
        self._special, self.size = dictionary.nspecial, len(dictionary)
        self.register_buffer("taught", torch.zeros(self.size))
        for name in ("tokens", "columns"):
            self.register_buffer(name, torch.arange(self.size), persistent=False)
        self.register_load_state_dict_post_hook(Shortlist._renew)

    def add(self, tokens: Tensor) -> None:
        self.taught[tokens.to(self.taught.device)] = 1
        self._renew()

    def _renew(self, _: object = None) -> None:
        listed = (self.taught > 0) | ~self.taught.any()
        listed[: self._special] = True
        listed |= (~listed).cumsum(dim=0) <= -listed.sum() % _BLOCK
        self.tokens, self.columns = listed.nonzero()[:, 0], listed.cumsum(dim=0) - 1
        self.size = len(self.tokens)
