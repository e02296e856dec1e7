"""`fairseq-ext doctor`."""

import platform
from argparse import ArgumentParser, Namespace
from importlib.metadata import distributions
from pathlib import Path

import fairseq
import torch
from tabulate import tabulate

import fairseq_ext
from fairseq_ext.align.binary import find_binary
from fairseq_ext.compat import apply_repairs
from fairseq_ext.errors import InputError
from fairseq_ext.ops.products import has_bfloat16

_PACKAGES = ("fairseq-ext", "ve-fairseq", "fairseq", "torch", "numpy", "sacrebleu", "transformers")


def add_arguments(parser: ArgumentParser) -> None:
    """It takes none."""


def run(args: Namespace) -> None:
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
