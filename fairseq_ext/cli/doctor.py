"""`fairseq-ext doctor`: print versions and hardware, and check a GPU's fast paths."""

import platform
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import fairseq
import torch
from tabulate import tabulate
from tqdm import tqdm

import fairseq_ext
from fairseq_ext.align.aligners import find_binary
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
    parser.add_argument(
        "--gpu",
        action="store_true",
        help="also check and time each of a GPU's fast paths beside its reference implementation",
    )


def run(args: Namespace) -> None:
    if args.gpu and not torch.cuda.is_available():
        cause = "finds no GPU" if torch.version.cuda else "was built without CUDA, so it has no GPU"
        raise InputError(f"nothing was checked: PyTorch {torch.__version__} {cause}")
    print(tabulate(_describe_setup().items(), tablefmt="plain", disable_numparse=True))
    if args.gpu:
        _check_gpu()


def _describe_setup() -> dict[str, str]:
    """Describe the versions, the hardware and the repairs to fairseq, each under its label."""
    setup = {"python": f"{platform.python_version()} on {platform.platform()}"}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            setup[name] = version(name)
    setup["plugin folder"] = str(Path(fairseq_ext.__file__).parent)
    setup["fairseq folder"] = str(Path(fairseq.__file__).parent)

    bfloat16 = "with" if has_bfloat16() else "without"
    setup["cpu"] = f"{torch.get_num_threads()} threads, {bfloat16} bfloat16"
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    setup["gpus"] = ", ".join(gpus) if gpus else "none"
    setup["aligner"] = _describe_aligner()
    setup["repairs"] = ", ".join(apply_repairs())
    return setup


def _describe_aligner() -> str:
    try:
        binary = find_binary()
    except InputError as error:
        return str(error)
    return str(binary) if binary else "built-in (no fast_align on the PATH or in FAST_ALIGN)"


def _check_gpu() -> None:
    """Print a table of all fast paths, and fail if any of them does."""
    running = gpu_trials.run_trials(gpu_trials.Sizes())
    outcomes = list(tqdm(running, "checking", unit=" paths"))
    rows = [_table_row(outcome) for outcome in outcomes]
    print()
    print(tabulate(rows, "keys", tablefmt="github", disable_numparse=True), flush=True)
    failed = [outcome for outcome in outcomes if outcome.finding.failure]
    if failed:
        raise InputError(
            f"{len(failed)} of {len(outcomes)} checks failed; use --plain-gpu, and report this "
            "table"
        )


def _table_row(outcome: gpu_trials.Outcome) -> dict[str, str]:
    return {
        "fast path": outcome.name,
        "precision": str(outcome.dtype).removeprefix("torch."),
        "difference": f"{outcome.finding.difference:.1e}",
        "allowed": f"{TOLERANCES[outcome.dtype]:.1e}",
        "fast ms": f"{1000 * outcome.fast_seconds:.2f}",
        "plain ms": f"{1000 * outcome.plain_seconds:.2f}",
        "speed-up": f"{outcome.plain_seconds / outcome.fast_seconds:.1f}",
        "result": outcome.finding.failure or "ok",
    }
