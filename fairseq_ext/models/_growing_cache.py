"""A layer of the `transformers` cache that grows in place. Import it through `require`."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer


class _RoomyLayer(DynamicLayer):
    """The stock layer copies all its keys and values at every step."""

    def __init__(self, stock: DynamicLayer, capacity: int) -> None:
        self.__dict__.update(vars(stock))
        self._capacity = capacity
        self._move(stock.keys, stock.values)

    def _move(self, *parts: Tensor) -> None:
        """Keys and values are [batch, heads, time, head width]."""
        self._rooms = [x.new_empty(*x.shape[:2], self._capacity, x.size(3)) for x in parts]
        self._used = 0
        self.update(*parts)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self._used
        self._used = self._used + keys.size(2)
        for room, part in zip(self._rooms, (keys, values), strict=True):
            room[:, :, start : self._used] = part
        self.keys, self.values = (room[:, :, : self._used] for room in self._rooms)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        self._move(self.keys[rows], self.values[rows])


def make_room(cache: Any, capacity: int) -> None:
    """For `capacity` positions, in each filled layer of the plain kind."""
    layers = getattr(cache, "layers", [])
    for number, layer in enumerate(layers):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layers[number] = _RoomyLayer(layer, capacity)
