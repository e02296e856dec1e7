"""`fairseq-ext doctor`."""

import platform
from argparse import ArgumentParser, Namespace
from importlib.metadata import distributions
from pathlib import Path

import fairseq
import torch
from tabulate import tabulate
from tqdm import tqdm

import fairseq_ext
from fairseq_ext.align.binary import find_binary
from fairseq_ext.compat import apply_repairs
from fairseq_ext.errors import InputError
from fairseq_ext.evaluate import gpu_trials
from fairseq_ext.gpu.guard import TOLERANCES
from fairseq_ext.ops.products import has_bfloat16

_PACKAGES = (
    "fairseq-ext",
    "ve-fairseq",
    "fairseq",
    "torch",
    "triton",
    "numpy",
    "sacrebleu",
    "transformers",
    "peft",
)


def add_arguments(parser: ArgumentParser) -> None:
    text = "also check and time each of a GPU's fast paths beside its plain twin"
    parser.add_argument("--gpu", action="store_true", help=text)


def run(args: Namespace) -> None:
    if args.gpu and not torch.cuda.is_available():
        build = "finds no GPU" if torch.version.cuda else "was built without CUDA, so it has no GPU"
        raise InputError(f"nothing was checked: PyTorch {torch.__version__} {build}")
    _describe()
    if args.gpu:
        _try_gpu()


def _try_gpu() -> None:
    found = list(tqdm(gpu_trials.outcomes(gpu_trials.Sizes()), "checking", unit=" paths"))
    rows = [
        {
            "fast path": one.name,
            "precision": str(one.dtype).removeprefix("torch."),
            "difference": f"{one.finding.difference:.1e}",
            "allowed": f"{TOLERANCES[one.dtype]:.1e}",
            "fast ms": f"{1000 * one.fast_seconds:.2f}",
            "plain ms": f"{1000 * one.plain_seconds:.2f}",
            "speed-up": f"{one.plain_seconds / one.fast_seconds:.1f}",
            "result": one.finding.failure or "ok",
        }
        for one in found
    ]
    print(
        "", tabulate(rows, "keys", tablefmt="github", disable_numparse=True), sep="\n", flush=True
    )
    if failures := sum(bool(one.finding.failure) for one in found):
        raise InputError(
            f"{failures} of {len(found)} checks failed; use --plain-gpu, and report this table"
        )


def _describe() -> None:
    try:
        aligner = find_binary() or "built-in (no fast_align on the PATH or in FAST_ALIGN)"
    except InputError as error:
        aligner = str(error)
    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    bfloat16 = "with" if has_bfloat16() else "without"
    rows = [
        ("python", f"{platform.python_version()} on {platform.platform()}"),
        *(
            (name, found.version)
            for name in _PACKAGES
            for found in list(distributions(name=name))[:1]
        ),
        ("plugin folder", Path(fairseq_ext.__file__).parent),
        ("fairseq folder", Path(fairseq.__file__).parent),
        ("cpu", f"{torch.get_num_threads()} threads, {bfloat16} bfloat16"),
        ("gpus", ", ".join(gpus) or "none"),
        ("aligner", aligner),
        ("repairs", ", ".join(apply_repairs())),
    ]
    print(tabulate(rows, tablefmt="plain", disable_numparse=True))
