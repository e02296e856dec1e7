"""A layer of the `transformers` cache that grows in place. Import it through `require`."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer


class _RoomyLayer(DynamicLayer):
    """A layer's keys and values, in buffers with room for `capacity` positions.

    The stock layer copies them all at every step. Both are [batch, heads, time, head width].
    """

    def __init__(self, stock: DynamicLayer, capacity: int) -> None:
        self.__dict__.update(vars(stock))
        self._capacity = capacity
        self._fill_new_buffers(stock.keys, stock.values)

    def _fill_new_buffers(self, keys: Tensor, values: Tensor) -> None:
        self._key_buffer = self._new_buffer(keys)
        self._value_buffer = self._new_buffer(values)
        self._used = 0
        self.update(keys, values)

    def _new_buffer(self, like: Tensor) -> Tensor:
        batch, heads, _, width = like.shape
        return like.new_empty(batch, heads, self._capacity, width)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self._used
        self._used += keys.size(2)
        self._key_buffer[:, :, start : self._used] = keys
        self._value_buffer[:, :, start : self._used] = values
        self.keys = self._key_buffer[:, :, : self._used]
        self.values = self._value_buffer[:, :, : self._used]
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        self._fill_new_buffers(self.keys[rows], self.values[rows])


def make_room(cache: Any, capacity: int) -> None:
    """Make room for `capacity` positions in each filled layer of the plain kind."""
    layers = getattr(cache, "layers", [])
    for number, layer in enumerate(layers):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layers[number] = _RoomyLayer(layer, capacity)
