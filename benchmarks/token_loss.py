"""The output layer and the token-level loss, forward and backward."""

import re
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from harness import parser, race, report

from fairseq_ext import ops
from fairseq_ext.ops.products import linear, prefers_onednn

arguments = parser(__doc__, rounds=9)
arguments.add_argument(
    "--shape",
    type=int,
    nargs=4,
    default=(1, 1536, 33280, 256),
    metavar=("ROWS", "TIME", "WORDS", "WIDTH"),
)
arguments.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
arguments.add_argument("--window", type=int, help="as --ul-window, for our rows")
arguments.add_argument("--only", default="", help="a pattern for the rows beside ours")
args = arguments.parse_args()
rows, time, words, width = args.shape

torch.manual_seed(0)
place = {"device": args.device, "dtype": getattr(torch, args.dtype)}
features = torch.randn(rows, time, width, **place).requires_grad_()
weight = (torch.randn(words, width, **place) / width**0.5).requires_grad_()
zipf = 1 / torch.arange(1, words + 1, device=args.device)
targets = zipf.multinomial(rows * time, replacement=True).view(rows, time)


def differentiate(loss: torch.Tensor) -> float:
    torch.autograd.grad(loss, (features, weight))
    return loss.item()


def ours(triton: bool | None = None, alpha: float = 1.0) -> float:
    candidates = ops.ContextCandidates(targets, window=args.window) if alpha else None
    terms = ops.linear_unlikelihood_loss(features, weight, targets, candidates, triton=triton)
    return differentiate(terms.loss)


def liger(**settings: int) -> float:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as loss

    flat = features.flatten(0, 1), weight, targets.flatten()
    return differentiate(loss(*flat, reduction="sum", **settings))


def cut_cross_entropy() -> float:
    from cut_cross_entropy import linear_cross_entropy

    return differentiate(linear_cross_entropy(features, weight, targets, reduction="sum"))


def log_probs() -> torch.Tensor:
    return F.linear(features, weight).log_softmax(dim=2, dtype=torch.float32)


def cross_entropy() -> float:
    return differentiate(F.nll_loss(log_probs().flatten(0, 1), targets.flatten(), reduction="sum"))


def dense_mask() -> float:
    scores = log_probs()
    own = targets[..., None]
    earlier = torch.ones(time, time, dtype=torch.bool, device=args.device).tril(-1)
    seen = torch.where(earlier, targets[:, None], own)
    mask = torch.zeros_like(scores).scatter_(2, seen, 1).scatter_(2, own, 0)
    return differentiate(-scores.gather(2, own).sum() - (mask * torch.log1p(-scores.exp())).sum())


@torch.no_grad()
def floor() -> None:
    flat = features.flatten(0, 1)
    torch.mm(flat, weight.T, out=logits)
    _ = logits @ weight, logits.T @ flat


@torch.no_grad()
def fastest_floor() -> None:
    """The same products, by the library that our loss calls."""
    for part in features.flatten(0, 1).split(512):
        scores = linear(part, weight)
        _ = linear(scores, weight.T), linear(part.T, scores.T)


jobs = {"cross-entropy": cross_entropy, "dense mask": dense_mask, "floor": floor}
if weight.is_cuda:  # The peers have no penalty, so ours is also timed without one.
    jobs |= {"ours, without Triton": partial(ours, False), "ours, alpha 0": partial(ours, alpha=0)}
    if find_spec("liger_kernel"):
        jobs |= {"Liger": liger, "Liger, large chunks": partial(liger, chunk_mem_const=64)}
    if find_spec("cut_cross_entropy") and args.dtype != "float32":
        jobs["Cut Cross-Entropy"] = cut_cross_entropy
if prefers_onednn(weight):
    jobs["floor, by oneDNN"] = fastest_floor
jobs = {"ours": ours} | {name: job for name, job in jobs.items() if re.search(args.only, name)}
logits = torch.empty(rows * time if "floor" in jobs else 0, words, **place)
if "dense mask" in jobs and args.window is None:
    torch.testing.assert_close(ours(), dense_mask(), rtol=1e-3, atol=0)
for name in jobs.keys() & {"ours, alpha 0", "Liger", "Liger, large chunks", "Cut Cross-Entropy"}:
    torch.testing.assert_close(jobs[name](), cross_entropy(), rtol=1e-2, atol=0)
found = race(jobs, args.device, args.rounds)
table = [
    {"form": name, "ms": 1000 * seconds, "our time / its": found["ours"][0] / seconds, "MB": peak}
    for name, (seconds, peak) in found.items()
]
report(table, args.device)
