"""For `doctor --gpu`: each fast path beside its plain twin, on random models and inputs."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from fairseq_ext import ops
from fairseq_ext.checkpoints.untrained import untrained
from fairseq_ext.generate.captured import step_path
from fairseq_ext.generate.generation import generate
from fairseq_ext.generate.loop import Stops
from fairseq_ext.generate.rules import GenerationConfig, Rule
from fairseq_ext.gpu.guard import TOLERANCES, FastPath, Finding, difference, fast_paths, worst
from fairseq_ext.models.fairseq import FairseqModel
from fairseq_ext.nat.engines.choice import Engines
from fairseq_ext.nat.teacher.model import TeacherReading
from fairseq_ext.ops.ctc import TRITON_CTC, ctc_posteriors
from fairseq_ext.ops.unlikelihood import TRITON_LOSS
from fairseq_ext.runtime.search.decoding import Decoding
from fairseq_ext.runtime.search.ngrams import ngram_keys
from fairseq_ext.tokenization.special_ids import EOS, UNK
from fairseq_ext.unlikelihood.detour import Detours


class Sizes(NamedTuple):
    layers: int = 4
    width: int = 256
    words: int = 8001
    batch: int = 8
    time: int = 512
    """Of the loss's rows. Sentences and continuations are a fraction of that."""
    rounds: int = 5


class Trial(NamedTuple):
    name: str
    path: FastPath
    job: Callable[[], object]
    verify: Callable[[], float] = lambda: 0.0
    """A further difference, beside that of the path's own check."""


class Outcome(NamedTuple):
    name: str
    dtype: torch.dtype
    finding: Finding
    fast_seconds: float
    plain_seconds: float


def outcomes(sizes: Sizes) -> Iterator[Outcome]:
    for dtype in TOLERANCES:
        if dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
            continue
        torch.manual_seed(0)
        for trials in (_losses, _continuations, _translations):
            yield from (_run(trial, dtype, sizes.rounds) for trial in trials(sizes, dtype))


def _run(trial: Trial, dtype: torch.dtype, rounds: int) -> Outcome:
    def seconds(fast: bool) -> float:
        with fast_paths(fast):
            torch.cuda.synchronize()
            start = time.perf_counter()
            trial.job()
            torch.cuda.synchronize()
            return time.perf_counter() - start

    trial.path.findings.clear()
    seconds(True), seconds(False)
    findings = trial.path.findings.values()
    gap = worst(trial.verify(), *(one.difference for one in findings)) if findings else math.nan
    finding = Finding(gap, None if gap <= TOLERANCES[dtype] else "it disagrees")
    finding = next((one for one in findings if one.failure), finding)
    times = zip(*((seconds(True), seconds(False)) for _ in range(rounds)), strict=True)
    return Outcome(trial.name, dtype, finding, *map(statistics.median, times))


def _tokens(sizes: Sizes, *shape: int) -> torch.Tensor:
    return torch.randint(UNK + 1, sizes.words, shape, device="cuda")


def _model(sizes: Sizes, dtype: torch.dtype, flags: str, *sides: str) -> Any:
    for side in sides:
        flags += f" --{side}-layers {sizes.layers} --{side}-embed-dim {sizes.width}"
        flags += f" --{side}-ffn-embed-dim {4 * sizes.width} --{side}-attention-heads 4"
    return untrained(flags, sizes.words)[0].to("cuda", dtype).eval()


def _losses(sizes: Sizes, dtype: torch.dtype) -> Iterator[Trial]:
    targets = _tokens(sizes, sizes.batch, sizes.time)
    features = torch.randn(*targets.shape, sizes.width, device="cuda")
    weight = 3 * torch.randn(sizes.words, sizes.width, device="cuda") / sizes.width**0.5
    inputs = [values.to(dtype).requires_grad_() for values in (features, weight)]

    def gradients(loss: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return loss, *torch.autograd.grad(loss, inputs)

    def fused() -> tuple[torch.Tensor, ...]:
        given = inputs[0], inputs[1], targets, ops.ContextCandidates(targets)
        return gradients(ops.linear_unlikelihood_loss(*given, label_smoothing=0.1).loss)

    def verify() -> float:
        logits = inputs[0].float() @ inputs[1].float().T
        whole = ops.token_unlikelihood_loss(logits, targets, label_smoothing=0.1)
        return worst(*map(difference, fused(), gradients(whole.loss)))

    yield Trial("token loss", TRITON_LOSS, fused, verify)
    if dtype == torch.float32:  # Its scores always are.
        scores = torch.randn(sizes.batch, sizes.time // 4, sizes.time // 8, device="cuda")
        real = torch.ones_like(scores[..., 0], dtype=torch.bool)
        posteriors = partial(ctc_posteriors, scores, targets[:, : scores.size(2) - 1], real)
        yield Trial("CTC posteriors", TRITON_CTC, posteriors)


def _continuations(sizes: Sizes, dtype: torch.dtype) -> Iterator[Trial]:
    flags = "--task language_modeling --arch transformer_lm"
    flags += f" --decoder-input-dim {sizes.width} --decoder-output-dim {sizes.width}"
    model = FairseqModel(_model(sizes, dtype, flags, "decoder"))
    prefixes = _tokens(sizes, sizes.batch, sizes.time // 16)
    rules: dict[str, Rule] = {
        name: GenerationConfig.parse(name) for name in ("greedy", "beam:4", "nucleus:0.9")
    }
    rules["detours"] = Detours(3, 0.5, False, (), ())
    for name, rule in rules.items():
        job = partial(generate, model, prefixes, rule, Stops(sizes.time // 8))
        yield Trial(f"continuation, {name}", step_path(model), job)


def _translations(sizes: Sizes, dtype: torch.dtype) -> Iterator[Trial]:
    sides = "encoder", "decoder"
    teacher = _model(sizes, dtype, "--task translation --arch transformer", *sides)
    flags = "--task translation_distill --arch nat_fertility_small --nat-rich-inputs"
    student = _model(
        sizes, dtype, f"{flags} --nat-spare-copies 0.5 --nat-separate-embeddings", *sides
    )
    student.fertility_predictor.bias.data[1] = 9  # At random, each token would get some 25 copies.
    sources = _tokens(sizes, sizes.batch, max(sizes.time // 32, 2))
    sources[:, -1] = EOS
    text = sources.flatten().cpu().numpy()
    ngrams = student.decoder.ngrams
    ngrams.add(0, partial(ngram_keys, text, ngrams.size))
    ways: dict[str, Any] = {"one pass": {"ngram_weight": 0}, "guided pass": {}}
    for name, options in (ways | {"NPD 10": {"npd_samples": 10}}).items():
        search: Any = Engines(student).search(Decoding(**options), teacher)
        yield Trial(name, search.path, partial(search.translate, sources[:1].tolist()))

    reading = TeacherReading(teacher)

    @torch.no_grad()
    def read() -> object:
        return reading.of(sources, student)(sources)

    yield Trial("fine-tuning's teacher", reading.path, read)
