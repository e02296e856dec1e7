"""Timing rivals side by side. Peak memory on a CPU is read from Linux's /proc."""

import re
import statistics
import time
from argparse import ArgumentParser
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from tabulate import tabulate

Job = Callable[[], object]
_Name = TypeVar("_Name")

MEGABYTE = 2**20
KILOBYTES_PER_MEGABYTE = 1024
_RESET_PEAK_MEMORY = "5"
"""What Linux wants to find in /proc/self/clear_refs for that."""


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    """The peak of memory."""


def make_parser(description: str | None, rounds: int = 5) -> ArgumentParser:
    """Make a parser with the flags that `time_jobs` needs."""
    parser = ArgumentParser(description=description)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=rounds, help="timed, after one to warm up")
    return parser


def time_jobs(jobs: Mapping[_Name, Job], device: str, rounds: int) -> dict[_Name, Cost]:
    """Measure each job's median time, and the most memory that it adds to what is held before it.

    The jobs take turns, so noise hits all. A first round warms them up, and counts only for memory.
    """
    measure = _measure_on_cpu if device == "cpu" else _measure_on_gpu
    runs: dict[_Name, list[Cost]] = {name: [] for name in jobs}
    for _ in range(1 + rounds):
        for name, job in jobs.items():
            runs[name].append(measure(job, device))

    costs = {}
    for name, own_runs in runs.items():
        seconds = statistics.median(run.seconds for run in own_runs[1:])
        megabytes = max(run.megabytes for run in own_runs)
        costs[name] = Cost(seconds, megabytes)
    return costs


def _measure_on_cpu(job: Job, _device: str) -> Cost:
    Path("/proc/self/clear_refs").write_text(_RESET_PEAK_MEMORY)
    held_before = _status_megabytes("VmRSS")
    start = time.perf_counter()
    job()
    seconds = time.perf_counter() - start
    return Cost(seconds, _status_megabytes("VmHWM") - held_before)


def _measure_on_gpu(job: Job, device: str) -> Cost:
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    held_before = torch.cuda.memory_allocated(device)
    start = time.perf_counter()
    job()
    torch.cuda.synchronize(device)
    seconds = time.perf_counter() - start
    return Cost(seconds, (torch.cuda.max_memory_allocated(device) - held_before) / MEGABYTE)


def _status_megabytes(field: str) -> float:
    """Read a field of this process's status: VmRSS is its memory now, and VmHWM the peak."""
    status = Path("/proc/self/status").read_text()
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", status)
    return int(kilobytes) / KILOBYTES_PER_MEGABYTE


def print_table(rows: Sequence[Mapping[str, object]], device: str = "cpu") -> None:
    """Print a table whose columns are the rows' keys, and the hardware below it."""
    print(tabulate(rows, "keys", floatfmt=".2f"))
    print(f"{_device_name(device)}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print()


def _device_name(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return model[1] if model else "CPU"
