"""Running stock `fairseq-train`, with a progress bar in place of its log."""

import ctypes
import json
import logging
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from fairseq_ext.compat.early_stop import STOPPING
from fairseq_ext.compat.save_on_request import REQUEST
from fairseq_ext.errors import InputError
from fairseq_ext.files.display import printable

logger = logging.getLogger(__name__)

LOG_FLAGS = ("--log-format", "json", "--log-interval", "1")
LAST_CHECKPOINT = "checkpoint_last.pt"
SAVE_SECONDS = 300
_PR_SET_PDEATHSIG = 1
"""The option of Linux's `prctl` that names the signal which a process gets as its parent ends."""

# The lines of the log that matter here.
_RESUMED = re.compile(r"Loaded checkpoint .* @ (\d+) updates")
_SAVED = re.compile(r"Saved checkpoint .* @ (\d+) updates")
_UPDATE = re.compile(r"\| train_inner \| (\{.*\})")
_BLEU = re.compile(r'\| valid \| .*"valid_bleu": "?([\d.]+)')
_NOTICE = re.compile(rf"(the GPU's memory is short|{STOPPING}).*")


def train(flags: Sequence[str], updates: int, log: Path) -> None:
    """Run `fairseq-train`, and have it save every few minutes, and at Ctrl-C.

    `flags` must hold `LOG_FLAGS`. All that it prints is added to the `log`, in its `--save-dir`.
    """
    command = [sys.executable, "-u", "-m", "fairseq_cli.train", *flags]
    log.parent.mkdir(exist_ok=True)
    with (
        log.open("a", encoding="utf-8", buffering=1) as file,
        # An update that starts a round is far slower, so the time left comes from a plain mean.
        tqdm(desc="training", total=updates, unit="update", smoothing=0) as bar,
        logging_redirect_tqdm(),
        # In a session of its own, Ctrl-C does not reach it.
        child_process(
            command, start_new_session=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process,
    ):
        assert process.stdout
        _LogWatcher(file, bar, log.parent / REQUEST).follow(process.stdout)
    if process.returncode:
        raise InputError(_describe_failure(process.returncode, log))


def _describe_failure(status: int, log: Path) -> str:
    if status < 0:  # A signal has ended it.
        cause = "it was killed, perhaps for want of memory"
    elif last_line := _last_filled_line(log):
        cause = last_line.removeprefix("fairseq_ext.errors.InputError: ")
    else:
        cause = "it said nothing"
    message = f"fairseq-train failed ({printable(cause)}). Its log is {log}"
    if log.with_name(LAST_CHECKPOINT).is_file():
        message += ". Run the command again to go on from the last save"
    return message


def _last_filled_line(path: Path) -> str:
    last = ""
    with path.open(encoding="utf-8") as lines:
        for line in lines:
            if line.strip():
                last = line.strip()
    return last


class _LogWatcher:
    """Reads the log of a training, shows its progress, and asks it to save."""

    def __init__(self, file: TextIO, bar: tqdm, request: Path) -> None:
        self._file = file
        self._bar = bar
        self._request = request
        """The file whose presence asks the training to save."""
        self._saved_update = 0
        self._saved_time = time.monotonic()

    def follow(self, lines: Iterable[str]) -> None:
        """Read the log to its end. At Ctrl-C, first wait for a save of what has been learnt."""
        try:
            for line in lines:
                self._handle_line(line)
        except KeyboardInterrupt:
            if self._bar.n > self._saved_update:
                self._save_before_stopping(lines)
            raise
        finally:
            self._request.unlink(missing_ok=True)

    def _save_before_stopping(self, lines: Iterable[str]) -> None:
        logger.info("saving after this update; press Ctrl-C again to stop without that")
        reached = self._bar.n
        self._request.touch()
        for line in lines:
            self._handle_line(line)
            if self._saved_update >= reached:
                logger.info("saved the training at update %d", self._saved_update)
                return

    def _handle_line(self, line: str) -> None:
        self._file.write(line)
        bar = self._bar
        if resumed := _RESUMED.search(line):
            self._saved_update = int(resumed[1])
            # The bar starts there, so that the earlier updates count in no rate.
            bar.initial = self._saved_update
            bar.n = self._saved_update
            bar.last_print_n = self._saved_update
        elif saved := _SAVED.search(line):
            self._saved_update = int(saved[1])
            self._saved_time = time.monotonic()
        elif notice := _NOTICE.search(line):
            logger.info(notice[0])
        elif bleu := _BLEU.search(line):
            text = f"agreement with the teacher: {float(bleu[1]):.1f} BLEU"
            bar.set_postfix_str(text, refresh=False)
        elif update := _UPDATE.search(line):
            self._count_update(json.loads(update[1]))

    def _count_update(self, figures: dict[str, Any]) -> None:
        if figures.get("fresh_loop") is not None:
            text = f"{float(figures['fresh_loop']):.0%} of the latest answers loop"
            self._bar.set_postfix_str(text, refresh=False)
        self._bar.update(int(figures["num_updates"]) - self._bar.n)
        if time.monotonic() - self._saved_time >= SAVE_SECONDS:
            self._saved_time = time.monotonic()
            self._request.touch()


@contextmanager
def child_process(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[str]"]:
    """Start a process, and wait for it at the end of the block.

    It is stopped if the block raises an exception, and on Linux if this process ends.
    """
    on_start = _end_with_parent if sys.platform == "linux" else None
    with subprocess.Popen(command, errors="replace", preexec_fn=on_start, **options) as process:
        try:
            yield process
            process.wait()
        except BaseException:
            process.terminate()
            raise


def _end_with_parent() -> None:
    """Have Linux kill the calling process when its parent ends.

    If it outlived a run that is killed, the next run would write into the same folder.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
