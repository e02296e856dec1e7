"""Timing rivals side by side. Peak memory on a CPU is read from Linux's /proc."""

import argparse
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

Job = Callable[[], Any]


def parser(description: str | None, rounds: int = 5) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=rounds, help="timed, after one to warm up")
    return parser


def hardware(device: str = "cpu") -> str:
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["CPU"]
    name = cpu[0] if device == "cpu" else torch.cuda.get_device_name(device)
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _once(job: Job, device: str) -> tuple[float, float]:
    """Seconds, and the most megabytes that the job held beyond those held before it."""
    if device == "cpu":
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        held = _megabytes("VmRSS")
    else:
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        held = torch.cuda.memory_allocated(device) / 2**20
    start = time.perf_counter()
    job()
    if device == "cpu":
        return time.perf_counter() - start, _megabytes("VmHWM") - held
    torch.cuda.synchronize(device)
    return time.perf_counter() - start, torch.cuda.max_memory_allocated(device) / 2**20 - held


def race(jobs: dict[str, Job], device: str, rounds: int) -> dict[str, tuple[float, float]]:
    """Each job's median seconds and highest megabytes. The jobs take turns, so noise hits all."""
    turns = [{name: _once(job, device) for name, job in jobs.items()} for _ in range(rounds + 1)]
    return {
        name: (statistics.median(t[name][0] for t in turns[1:]), max(t[name][1] for t in turns))
        for name in jobs
    }


def report(rows: list[dict[str, Any]], device: str = "cpu") -> None:
    print(tabulate(rows, "keys", floatfmt=".2f"), hardware(device), sep="\n", end="\n\n")
