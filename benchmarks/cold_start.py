"""One raw sentence from a new process: an export against the teacher in CTranslate2.

`translation.py` calls this. Neither side imports torch, as where only that side is installed.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path

from harness import race

START = """
import atexit, sys
sys.modules |= dict.fromkeys(["torch", "transformers"])
atexit.register(lambda: print(*(l.split()[1] for l in open("/proc/self/status") if "VmHWM" in l)))
"""
OURS = """
from fairseq_ext.cli import main
sys.exit(main(["translate", sys.argv[1]]))
"""
THEIRS = """
import ctranslate2, sentencepiece
pieces = sentencepiece.SentencePieceProcessor(sys.argv[2])
engine = ctranslate2.Translator(sys.argv[1], intra_threads=int(sys.argv[3]))
(found,) = engine.translate_batch([pieces.encode(input(), out_type=str)], beam_size=1)
print(pieces.decode(found.hypotheses[0]))
"""


def cold_start(
    export: Path, converted: Path, subwords: Path, sentence: str, threads: int, rounds: int
) -> dict[str, float]:
    """CTranslate2 gets the faster of one thread and all."""
    peaks: dict[str, float] = {}

    def run(name: str, code: str, *arguments: object) -> None:
        command = [sys.executable, "-c", START + code, *map(str, arguments)]
        *text, peak = subprocess.check_output(command, input=sentence, text=True).splitlines()
        if not any(text):
            sys.exit(f"{name} gave no translation")
        peaks[name] = int(peak) / 1024

    commands = {"ours": (OURS, export)}
    commands |= {f"theirs {n}": (THEIRS, converted, subwords, n) for n in {1, threads}}
    jobs = {name: partial(run, name, *command) for name, command in commands.items()}
    seconds = {name: found[0] for name, found in race(jobs, "cpu", rounds).items()}
    best = min(set(seconds) - {"ours"}, key=seconds.__getitem__)
    return {
        "seconds": seconds["ours"],
        "CTranslate2's": seconds[best],
        "time / its": seconds["ours"] / seconds[best],
        "MB": peaks["ours"],
        "its MB": peaks[best],
        "memory / its": peaks["ours"] / peaks[best],
    }
