"""The output layer and the token-level loss, forward and backward."""

import re
from argparse import Namespace
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from harness import Job, make_parser, print_table, time_jobs
from torch import Tensor

from fairseq_ext import ops
from fairseq_ext.ops.products import linear, prefers_onednn

WITHOUT_PENALTY = ("ours, alpha 0", "Liger", "Liger, large chunks", "Cut Cross-Entropy")
"""The rows whose loss must be the cross-entropy."""
ONEDNN_CHUNK = 512
"""The positions whose logits the floor by oneDNN makes at once."""


def parse_arguments() -> Namespace:
    parser = make_parser(__doc__, rounds=9)
    parser.add_argument(
        "--shape",
        type=int,
        nargs=4,
        default=(1, 1536, 33280, 256),
        metavar=("ROWS", "TIME", "WORDS", "WIDTH"),
    )
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
    parser.add_argument("--window", type=int, help="as --ul-window, for our rows")
    parser.add_argument("--only", default="", help="a pattern for the rows beside ours")
    return parser.parse_args()


class OutputLayer:
    """A random output layer with one batch, and each way to take the gradient of a loss on it.

    The features are [rows, time, width], the weight [words, width] and the targets [rows, time].
    """

    def __init__(self, args: Namespace) -> None:
        rows, time, words, width = args.shape
        placement = {"device": args.device, "dtype": getattr(torch, args.dtype)}
        self.window = args.window
        self.features = torch.randn(rows, time, width, **placement).requires_grad_()
        self.weight = (torch.randn(words, width, **placement) / width**0.5).requires_grad_()
        zipf = 1 / torch.arange(1, words + 1, device=args.device)
        self.targets = zipf.multinomial(rows * time, replacement=True).view(rows, time)
        self._logits: Tensor | None = None

    def ours(self, triton: bool | None = None, has_penalty: bool = True) -> float:
        candidates = None
        if has_penalty:
            candidates = ops.ContextCandidates(self.targets, window=self.window)
        terms = ops.linear_unlikelihood_loss(
            self.features, self.weight, self.targets, candidates, triton=triton
        )
        return self._differentiate(terms.loss)

    def liger(self, **settings: int) -> float:
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        features = self.features.flatten(0, 1)
        loss = liger_fused_linear_cross_entropy(
            features, self.weight, self.targets.flatten(), reduction="sum", **settings
        )
        return self._differentiate(loss)

    def cut_cross_entropy(self) -> float:
        from cut_cross_entropy import linear_cross_entropy

        loss = linear_cross_entropy(self.features, self.weight, self.targets, reduction="sum")
        return self._differentiate(loss)

    def cross_entropy(self) -> float:
        loss = F.nll_loss(self._log_probs().flatten(0, 1), self.targets.flatten(), reduction="sum")
        return self._differentiate(loss)

    def dense_mask(self) -> float:
        """Take the unlikelihood loss through a mask of the candidates, [rows, time, words]."""
        log_probs = self._log_probs()
        time = self.targets.size(1)
        own_target = self.targets[..., None]
        is_earlier = torch.ones(time, time, dtype=torch.bool, device=log_probs.device).tril(-1)
        context = torch.where(is_earlier, self.targets[:, None], own_target)
        mask = torch.zeros_like(log_probs)
        mask.scatter_(2, context, 1)
        mask.scatter_(2, own_target, 0)
        likelihood_loss = -log_probs.gather(2, own_target).sum()
        penalty = -(mask * torch.log1p(-log_probs.exp())).sum()
        return self._differentiate(likelihood_loss + penalty)

    @torch.no_grad()
    def floor(self) -> None:
        """Compute only the three products that any loss needs: the logits and both gradients."""
        features = self.features.flatten(0, 1)
        logits = torch.mm(features, self.weight.T, out=self._logits)
        _gradients = (logits @ self.weight, logits.T @ features)

    @torch.no_grad()
    def onednn_floor(self) -> None:
        """Compute the same three products, by the library that our loss calls."""
        for features in self.features.flatten(0, 1).split(ONEDNN_CHUNK):
            logits = linear(features, self.weight)
            _gradients = (linear(logits, self.weight.T), linear(features.T, logits.T))

    def allocate_logits(self) -> None:
        """Make room for the floor's logits, [rows * time, words], so that it is not timed."""
        self._logits = self.weight.new_empty(self.targets.numel(), len(self.weight))

    def _log_probs(self) -> Tensor:
        return F.linear(self.features, self.weight).log_softmax(dim=2, dtype=torch.float32)

    def _differentiate(self, loss: Tensor) -> float:
        torch.autograd.grad(loss, (self.features, self.weight))
        return loss.item()


def list_rivals(layer: OutputLayer) -> dict[str, Job]:
    """Name the ways beside ours that this device and the installed libraries allow."""
    rivals = {
        "cross-entropy": layer.cross_entropy,
        "dense mask": layer.dense_mask,
        "floor": layer.floor,
    }
    if layer.weight.is_cuda:
        rivals["ours, without Triton"] = partial(layer.ours, triton=False)
        # The peers have no penalty, so ours is also timed without one.
        rivals["ours, alpha 0"] = partial(layer.ours, has_penalty=False)
        if find_spec("liger_kernel"):
            rivals["Liger"] = layer.liger
            rivals["Liger, large chunks"] = partial(layer.liger, chunk_mem_const=64)
        if find_spec("cut_cross_entropy") and layer.weight.dtype != torch.float32:
            rivals["Cut Cross-Entropy"] = layer.cut_cross_entropy
    if prefers_onednn(layer.weight):
        rivals["floor, by oneDNN"] = layer.onednn_floor
    return rivals


def check_losses(layer: OutputLayer, jobs: dict[str, Job]) -> None:
    """Stop unless the ways that should compute the same loss do."""
    if "dense mask" in jobs and layer.window is None:
        torch.testing.assert_close(layer.ours(), layer.dense_mask(), rtol=1e-3, atol=0)
    for name in WITHOUT_PENALTY:
        if name in jobs:
            torch.testing.assert_close(jobs[name](), layer.cross_entropy(), rtol=1e-2, atol=0)


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    layer = OutputLayer(args)
    jobs = {"ours": layer.ours}
    for name, job in list_rivals(layer).items():
        if re.search(args.only, name):
            jobs[name] = job
    if "floor" in jobs:
        layer.allocate_logits()
    check_losses(layer, jobs)
    costs = time_jobs(jobs, args.device, args.rounds)

    table = [
        {
            "form": name,
            "ms": 1000 * cost.seconds,
            "our time / its": costs["ours"].seconds / cost.seconds,
            "MB": cost.megabytes,
        }
        for name, cost in costs.items()
    ]
    print_table(table, args.device)


if __name__ == "__main__":
    main()
