"""Every GPU row of the manual, in one process: gpu.py DATA TEACHER STUDENT.

The token loss has its peers if liger-kernel and cut-cross-entropy are installed. The rows that
need a card, those two among them, have never run.
"""

import gc
import re
import runpy
import sys
import traceback
from argparse import Namespace
from pathlib import Path

import torch
from harness import make_parser

DECODING = "--nat-extra-copies 0.2 --npd-max-tokens 65536"
COMMANDS = [
    f"translation {DECODING} --singles 30 --max-tokens 4096 16384 --rounds 3",
    f"translation {DECODING} --singles 1 --repeat 20 --max-tokens 4096 16384 65536 --only "
    "one.pass|greedy,.float(16|32)",
    "sequence_step",
    "sequence_step --dtype float16",
    "sequence_step --dtype bfloat16 --layers 12 --width 768 --words 50257 --heads 12",
    "token_loss --dtype bfloat16 --shape 8 1024 50257 768",
    "token_loss --dtype bfloat16 --shape 8 1024 50304 768",
    "token_loss --dtype float16 --shape 1 1536 267744 1024",
    "token_loss --dtype float16 --shape 1 1536 50257 768 --only ^ours$|^cross",
    "token_loss --dtype float16 --shape 1 16384 50257 768 --only ^ours$|^cross",
]
REHEARSAL_FLAGS = {
    "translation": "--singles 1 --repeat 1 --npd 2 --max-tokens 512",
    "sequence_step": "--layers 1 --width 24 --words 30 --prefixes 1",
    "token_loss": "--shape 2 9 50 16",
}


def parse_arguments() -> Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("inputs", nargs=3, metavar="PATH", help="as for translation.py")
    parser.add_argument("--only", default="", help="a pattern for the commands")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, which a CPU can run")
    return parser.parse_args()


def run_benchmark(command: str, args: Namespace) -> None:
    """Print one of the commands, and run it in this process. Of two values, the later counts."""
    name, *flags = command.split()
    print(f"$ python benchmarks/{name}.py", *flags, flush=True)
    script = str(Path(__file__).with_name(f"{name}.py"))
    sys.argv = [script]
    if name == "translation":
        sys.argv += args.inputs
    sys.argv += ["--device", args.device, "--rounds", str(args.rounds), *flags]
    if args.rehearse:
        sys.argv += [*REHEARSAL_FLAGS[name].split(), "--rounds", "1"]
    runpy.run_path(script, run_name="__main__")


def main() -> None:
    args = parse_arguments()
    status = 0
    for command in COMMANDS:
        if not re.search(args.only, command):
            continue
        try:
            run_benchmark(command, args)
        except Exception:  # The other rows are still worth the card's time.
            status = 1
            traceback.print_exc()
        gc.collect()
        torch.cuda.empty_cache()
    sys.exit(status)


if __name__ == "__main__":
    main()
