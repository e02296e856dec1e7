"""Every GPU row of the manual, in one process: gpu.py DATA TEACHER STUDENT.

The token loss has its peers if liger-kernel and cut-cross-entropy are installed. The rows that
need a card, those two among them, have never run.
"""

import gc
import re
import runpy
import sys
import traceback
from pathlib import Path

import torch
from harness import parser

arguments = parser(__doc__)
arguments.add_argument("inputs", nargs=3, metavar="PATH", help="as for translation.py")
arguments.add_argument("--only", default="", help="a pattern for the commands")
arguments.add_argument("--rehearse", action="store_true", help="tiny sizes, which a CPU can run")
args = arguments.parse_args()

DECODING = "--nat-extra-copies 0.2 --npd-max-tokens 65536"
COMMANDS = [
    f"translation {DECODING} --singles 30 --max-tokens 4096 16384 --rounds 3",
    f"translation {DECODING} --singles 1 --repeat 20 --max-tokens 4096 16384 65536 --only "
    "one.pass|greedy,.float(16|32)",
    "sequence_step",
    "sequence_step --dtype float16",
    "sequence_step --dtype bfloat16 --layers 12 --width 768 --words 50257 --heads 12",
    *(
        f"token_loss --dtype {dtype} --shape {shape}"
        for dtype, shape in (
            ("bfloat16", "8 1024 50257 768"),
            ("bfloat16", "8 1024 50304 768"),
            ("float16", "1 1536 267744 1024"),
        )
    ),
    *(
        f"token_loss --dtype float16 --shape 1 {time} 50257 768 --only ^ours$|^cross"
        for time in (1536, 16384)
    ),
]
TINY = {
    "translation": "--singles 1 --repeat 1 --npd 2 --max-tokens 512",
    "sequence_step": "--layers 1 --width 24 --words 30 --prefixes 1",
    "token_loss": "--shape 2 9 50 16",
}

failed = False
for command in (command for command in COMMANDS if re.search(args.only, command)):
    name, *flags = command.split()
    print(f"$ python benchmarks/{name}.py", *flags, flush=True)
    if args.rehearse:
        flags += [*TINY[name].split(), "--rounds", "1"]
    script = Path(__file__).with_name(f"{name}.py")
    inputs = args.inputs * (name == "translation")
    sys.argv = [str(script), *inputs, "--device", args.device, "--rounds", str(args.rounds), *flags]
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Exception:  # The other rows are still worth the card's time.
        failed = True
        traceback.print_exc()
    gc.collect()
    torch.cuda.empty_cache()
sys.exit(failed)
