"""Tracing the stages into ONNX graphs.

The tracer is that of TorchScript. It is many times faster than torch's default exporter, which lets
`--nat-onnx` trace at each start. A tracer can mistake a size for a constant, so each graph is run
beside its stage on inputs of other sizes.
"""

import inspect
import io
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from fairseq.models.transformer import TransformerModelBase
from fairseq.modules.checkpoint_activations import unwrap_checkpoint
from torch import Tensor, nn

from fairseq_ext.errors import InputError
from fairseq_ext.nat.engines.eager import EagerEngine
from fairseq_ext.nat.engines.quantization import quantize
from fairseq_ext.nat.engines.stages import Stages, StudentStages, TeacherStages
from fairseq_ext.nat.student.attention import PositionalAttention
from fairseq_ext.runtime.batching import padded
from fairseq_ext.runtime.onnx.graphs import GraphEngine
from fairseq_ext.runtime.search.engine import OPAQUE, OUTPUTS, TRACED_AS
from fairseq_ext.tokenization.frequency import frequency_order
from fairseq_ext.tokenization.special_ids import EOS, UNK
from fairseq_ext.transformer.kernels import Kernels

_OPSET = 17
_HIDDEN = -1e30
_SWAPPED = 0.1
_WIDE = (*OPAQUE, "past", "probabilities")
"""The inputs whose third size is the model's own."""
_CALIBRATION_LENGTHS = (2, 4, 8, 12, 16, 24, 32, 48)
_CALIBRATION_TOKENS = 256  # Of each length.


class _Orders(NamedTuple):
    """Each side's ids, from the most frequent token to the rarest: [vocabulary]."""

    source: np.ndarray
    target: np.ndarray

    @classmethod
    def of(cls, model: TransformerModelBase) -> "_Orders":
        dictionaries = model.encoder.dictionary, model.decoder.dictionary
        return cls(*(frequency_order(words.symbols, words.count) for words in dictionaries))


class _FusedAttention(torch.autograd.Function):
    """ONNX Runtime's own operator. Only the shape of `forward` matters to the trace."""

    @staticmethod
    def forward(_: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, heads: int) -> Any:
        return torch.zeros_like(query)

    @staticmethod
    def symbolic(g: Any, query: Any, key: Any, value: Any, bias: Any, heads: int) -> Any:
        absent = g.op("prim::Constant").setType(torch.OptionalType.ofTensor())
        inputs = query, key, value, absent, absent, bias
        mixed = g.op("com.microsoft::MultiHeadAttention", *inputs, num_heads_i=heads)
        return mixed.setType(query.type())


class _GraphKernels(Kernels, nn.Module):
    def __init__(self, model: TransformerModelBase) -> None:
        super().__init__()
        attentions = [m for m in model.modules() if isinstance(m, PositionalAttention)]
        with torch.no_grad():
            self._tables = {
                layer: layer(model.decoder.positions)
                for attention in attentions
                for layer in (attention.q_proj, attention.k_proj)
            }
            if (shortlist := getattr(model.decoder, "shortlist", None)) is not None:
                weight = model.decoder.output_projection.weight[shortlist.tokens]
                self._chosen = nn.Parameter(weight.T.contiguous())  # Constants are not quantised.

    def linear(self, x: Tensor, *layers: nn.Linear) -> Tensor:
        """A joined weight would be a constant."""
        return layers[0](x) if len(layers) == 1 else torch.cat([one(x) for one in layers], dim=-1)

    def linears(self, x: Tensor, *layers: nn.Linear, rows: Tensor | None = None) -> list[Tensor]:
        """One product each, since ONNX Runtime would copy the parts of a joined one."""
        return [layer(x) if rows is None else layer(x).index_select(0, rows) for layer in layers]

    def chosen(self, x: Tensor, layer: nn.Linear, outputs: Tensor) -> Tensor:
        return x @ self._chosen

    def table(self, rows: Tensor, times: Tensor, layer: nn.Linear) -> Tensor:
        return nn.functional.embedding(times, self._tables[layer])

    def mask(self, allowed: Tensor, queries: Tensor) -> Tensor:
        """What is added to the scores, with a row for each query."""
        rows = torch.zeros_like(queries, dtype=torch.float32)[:, None, :, None]
        return torch.where(allowed, rows, rows + _HIDDEN)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, heads: int, dropout: float
    ) -> Tensor:
        return _FusedAttention.apply(query, key, value, mask, heads)


class _Traced(nn.Module):
    def __init__(self, stages: Stages, stage: str) -> None:
        super().__init__()
        self.model = unwrap_checkpoint(stages.model)
        self._stage = stage
        self.kernels = _GraphKernels(stages.model)
        self._stages = type(stages)(stages.model, self.kernels)
        if isinstance(stages, TeacherStages):  # A mask from an earlier call would be a constant.
            stages.model.decoder._future_mask = torch.empty(0)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return list(getattr(self._stages, self._stage)(*inputs))


def trace(stages: Stages, stage: str, precision: str) -> onnx.ModelProto:
    """The graph of one stage of a model that is on the CPU, in single precision."""
    name = stage
    stage = TRACED_AS.get(stage, stage)
    orders = _Orders.of(stages.model)
    with warnings.catch_warnings(), torch.autocast("cpu", enabled=False):
        warnings.simplefilter("ignore")  # Of sizes taken for constants, which `_check` rules out.
        try:
            graph = _record(stages, stage, orders)
            _check(stages, stage, orders, graph)
        except Exception as error:  # The tracer and ONNX Runtime each have their own.
            role = "student" if isinstance(stages, StudentStages) else "teacher"
            cause = " ".join(str(error).split())[:200]
            raise InputError(
                f"this {role}'s stage '{name}' cannot be written in ONNX ({cause}); decode with "
                "the checkpoint in PyTorch"
            ) from error
        if precision == "int8":
            return quantize(graph, _calibration(stages, stage, orders))
        return graph


@torch.no_grad()
def _record(stages: Stages, stage: str, orders: _Orders) -> onnx.ModelProto:
    inputs = {
        name: torch.as_tensor(x, dtype=torch.float32 if isinstance(x, float) else None)
        for name, x in _example(stages, stage, orders, (3, 2)).items()
    }
    free = {
        name: {axis: f"{name}_{axis}" for axis in range(2 if name in _WIDE else x.dim())}
        for name, x in inputs.items()
    }
    stream = io.BytesIO()
    torch.onnx.export(
        _Traced(stages, stage).eval(),
        tuple(inputs.values()),
        stream,  # type: ignore[arg-type]
        input_names=list(inputs),
        output_names=list(OUTPUTS[stage]),
        dynamic_axes=free,
        opset_version=_OPSET,
        dynamo=False,
    )
    return onnx.load_from_string(stream.getvalue())


def _calibration(stages: Stages, stage: str, orders: _Orders) -> Iterator[dict[str, Any]]:
    """Inputs from which to take int8's scales. They need no text, which an export may not have."""
    for length in _CALIBRATION_LENGTHS:
        yield _example(stages, stage, orders, (length,) * (_CALIBRATION_TOKENS // length))


def _example(
    stages: Stages, stage: str, orders: _Orders, lengths: tuple[int, ...]
) -> dict[str, Any]:
    """A stage's inputs, for sources of these lengths. With padding, stock modules use masks.

    The tokens' ranks in frequency are drawn by Zipf's law.
    """
    random = np.random.default_rng(lengths)
    traits = stages.traits

    def rows(lengths: Any, limit: int, order: np.ndarray) -> np.ndarray:
        sentences = []
        for length in lengths:
            draws = random.random(min(length, limit) - 1)
            ranks = (UNK - 1 + (len(order) - UNK) ** draws).astype(int)
            sentences.append([*order[ranks], EOS])
        return padded(sentences)

    given: dict[str, Any] = {"tokens": rows(lengths, traits.source_limit, orders.source)}
    given["rows"] = np.array([*range(len(lengths)), 0])
    engine = EagerEngine(stages)
    if isinstance(stages, TeacherStages):
        given["memory"] = engine.run("read", tokens=given["tokens"])[0].numpy()
        outputs = rows([n + 2 for n in (*lengths, 1)], traits.target_limit, orders.target)
        places = np.arange(outputs.shape[1]) + np.zeros_like(outputs)
        given |= {"outputs": outputs, "unkpen": 0.0, "past": given["memory"][given["rows"], :0]}
        past = engine.run("verify", **given, places=places)[-1].numpy()
        given |= {"places": places[:, 1:], "past": past[:, :-1]}
    else:
        room = {"rule": 0, "spare": 0.5, "limit": min(4 * lengths[0], traits.target_limit)}
        found = engine.run("encode", tokens=given["tokens"], **room)
        given |= room | dict(zip(OUTPUTS["encode"], map(np.asarray, found), strict=True))
        given["copies"] = given["copies"][given["rows"]]
        shape = len(lengths), lengths[0] + 1, given["tokens"].shape[1]
        given |= {
            "width": int(given["copies"].sum(axis=1).max()),
            "uniforms": random.random(shape, np.float32),
            "fertilities": random.integers(3, size=shape),
            "temperature": 1.0,
            "unkpen": 0.0,
        }
    method = "decode_all" if stage.startswith("decode") else stage
    names = inspect.signature(getattr(stages, method)).parameters
    return {name: given[name] for name in names}


def _check(stages: Stages, stage: str, orders: _Orders, graph: onnx.ModelProto) -> None:
    example = _example(stages, stage, orders, lengths=(6, 2, 4))
    engine = GraphEngine(stages.traits, lambda _: graph.SerializeToString(), threads=1)
    found, expected = (one.run(stage, **example) for one in (engine, EagerEngine(stages)))
    for name, ours, theirs in zip(OUTPUTS[stage], found, map(np.asarray, expected), strict=True):
        if name == "candidates":  # Of so many, two may be close enough to swap.
            np.testing.assert_array_less(np.mean(ours != theirs), _SWAPPED)
        else:
            np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=1e-3)
