"""One-pass speed of this checkout beside another, such as an earlier release.

Each side runs `Translator` in processes of its own, and they take turns. Times run from raw text to
raw text. Each side writes its own exports.
To get a release: mkdir OLD && git archive COMMIT | tar -x -C OLD
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import torch
from harness import race, report

WORKER = """
import json, logging, sys
from fairseq_ext import Translator
logging.disable(logging.WARNING)
folder, student, text, options = sys.argv[1:]
translator = Translator(folder, student or None, **json.loads(options))
lines = open(text, encoding="utf-8").read().splitlines()
for request in sys.stdin:
    count, size, workers = json.loads(request)
    for batch in [lines[:count]] if size else [[line] for line in lines[:count]]:
        translator.translate(batch, max_tokens=size or 1, workers=workers)
    print(flush=True)
"""
ENGINES = {
    "float32": {},
    "bfloat16": {"nat_bf16": True},
    "export-float32": {"precision": "float32"},
    "export-int8": {"precision": "int8"},
    "other-s-export-int8": {"precision": "int8", "writer": "other"},
}
COMMAND = [sys.executable, "-c", "import sys, fairseq_ext.cli as cli; sys.exit(cli.main())"]

arguments = argparse.ArgumentParser(description=__doc__)
arguments.add_argument("other", type=Path, help="the other checkout")
arguments.add_argument("folder", type=Path, help="a prepared folder")
arguments.add_argument("student", type=Path)
arguments.add_argument("text", type=Path, help="raw sources")
arguments.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
arguments.add_argument("--rounds", type=int, default=7)
arguments.add_argument("--singles", type=int, default=100, help="sentences timed one at a time")
arguments.add_argument("--batched", type=int, default=400, help="sentences timed in batches")
arguments.add_argument("--max-tokens", type=int, nargs="+", default=[256, 1024], help="best wins")
arguments.add_argument("--nat-extra-copies", type=float, default=0.0, help="as in decoding")
args = arguments.parse_args()

CHECKOUTS = {"this": Path(__file__).parent.parent, "other": args.other}
DECODING = {"fertility_decoding": "running", "nat_extra_copies": args.nat_extra_copies}
threads = torch.get_num_threads()
scratch, first_line = tempfile.TemporaryDirectory(), args.text.read_bytes().partition(b"\n")[0]


@cache
def export(side: str, precision: str) -> Path:
    out, paths = Path(scratch.name, f"{side}-{precision}"), (args.folder, args.student)
    folder, student = (path.absolute() for path in paths)
    flags = [folder, "--path", student, "--precision", precision, "--out", out]
    subprocess.run([*COMMAND, "export", *flags], cwd=CHECKOUTS[side], check=True)
    return out


def model(side: str, options: dict) -> tuple[Path, Path | str, dict]:
    """The folder, the checkpoint if any, and the options of `Translator`."""
    if "precision" in options:
        return export(options.get("writer", side), options["precision"]), "", DECODING
    return args.folder.absolute(), args.student.absolute(), DECODING | options


def start(side: str, options: dict, workers: int) -> subprocess.Popen:
    *paths, decoding = model(side, options)
    return subprocess.Popen(
        [sys.executable, "-c", WORKER, *paths, args.text.absolute(), json.dumps(decoding)],
        cwd=CHECKOUTS[side],  # Python looks there first.
        env=os.environ | {"OMP_NUM_THREADS": str(threads // workers)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def cold_start(side: str, options: dict) -> None:
    command, line = [*COMMAND, "translate", model(side, options)[0]], first_line
    subprocess.run(command, cwd=CHECKOUTS[side], input=line, capture_output=True, check=True)


def ask(worker: subprocess.Popen, *request: int) -> None:
    print(json.dumps(request), file=worker.stdin, flush=True)
    if not worker.stdout.readline():
        sys.exit("a worker failed")


def row(name: str, options: dict, workers: int = 1) -> dict:
    sides = {side: start(side, options, workers) for side in CHECKOUTS}
    jobs = {
        f"{side} {size}": partial(
            ask, worker, args.batched if size else args.singles, size, workers
        )
        for size in (0, *args.max_tokens)
        for side, worker in sides.items()
    }
    if is_timed_cold := "precision" in options and workers == 1:
        jobs |= {side: partial(cold_start, side, options) for side in sides}
    seconds = {job: found[0] for job, found in race(jobs, "cpu", args.rounds).items()}
    for worker in sides.values():
        worker.communicate()
    batched = [min(seconds[f"{side} {size}"] for size in args.max_tokens) for side in sides]
    return {
        "engine": name,
        "ms, one sentence": 1000 * seconds["this 0"] / args.singles,
        "time / other's, one sentence": seconds["this 0"] / seconds["other 0"],
        "time / other's, batches": batched[0] / batched[1],
        "time / other's, cold start": seconds["this"] / seconds["other"] if is_timed_cold else None,
    }


rows = []
for name in args.engines:
    rows.append(row(name, ENGINES[name]))
    if "export" in name:
        rows.append(row(f"{name}, a batch a thread", ENGINES[name], threads))
report(rows)
scratch.cleanup()
