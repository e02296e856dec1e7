"""Running stock `fairseq-train`, with a progress bar in place of its log."""

import ctypes
import json
import re
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fairseq_ext.errors import InputError
from fairseq_ext.files.text import printable

LOG_FLAGS = ("--log-format", "json", "--log-interval", "1")
_PR_SET_PDEATHSIG = 1
_RESUMED = re.compile(r"Loaded checkpoint .* @ (\d+) updates")
_UPDATE = re.compile(r"\| train_inner \| (\{.*\})")
_BLEU = re.compile(r'\| valid \| .*"valid_bleu": "?([\d.]+)')


def train(flags: Sequence[str], updates: int, log: Path) -> None:
    """`flags` must hold `LOG_FLAGS`. All that the program prints is added to the `log`."""
    command = [sys.executable, "-u", "-m", "fairseq_cli.train", *flags]
    last = deque([""], maxlen=1)
    log.parent.mkdir(exist_ok=True)
    with (
        log.open("a", encoding="utf-8", buffering=1) as file,
        # An update that starts a round is far slower, so the time left comes from a plain mean.
        tqdm(desc="training", total=updates, unit="update", smoothing=0) as bar,
        child_process(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process,
    ):
        for line in process.stdout or ():
            file.write(line)
            last.extend(filter(None, [line.strip()]))
            _show(line, bar)
    if process.returncode:
        cause = "it was killed, perhaps for want of memory" if process.returncode < 0 else last[0]
        raise InputError(
            f"fairseq-train failed ({printable(cause)}). Its log is {log}. Run the command again "
            "to go on from the last save"
        )


@contextmanager
def child_process(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[str]"]:
    """The end of the block waits for it. It ends with an exception, and with this process."""
    ending = _end_with_parent if sys.platform == "linux" else None
    with subprocess.Popen(command, errors="replace", preexec_fn=ending, **options) as process:
        try:
            yield process
            process.wait()
        except BaseException:
            process.terminate()
            raise


def _end_with_parent() -> None:
    """If it outlived a run that is killed, the next run would write into the same folder."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _show(line: str, bar: tqdm) -> None:
    if resumed := _RESUMED.search(line):
        bar.initial = bar.n = bar.last_print_n = int(resumed[1])
    elif bleu := _BLEU.search(line):
        bar.set_postfix_str(f"agreement with the teacher: {float(bleu[1]):.1f} BLEU", refresh=False)
    elif update := _UPDATE.search(line):
        figures = json.loads(update[1])
        if figures.get("loop") is not None:
            bar.set_postfix_str(f"{float(figures['loop']):.0%} of this batch loops", refresh=False)
        bar.update(int(figures["num_updates"]) - bar.n)
