"""Running shell scripts whose fairseq commands start at once.

Importing torch takes longer than a smoke run. So the commands on the script's PATH are stubs, and
each has a fork of one warm process run the real entry point; so does `python SCRIPT`. Run this file
to be that process.
"""

import contextlib
import copy
import gc
import json
import os
import runpy
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import traceback
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

COMMANDS = [f"fairseq-{name}" for name in ("ext", "train", "preprocess", "generate", "interactive")]
STUB = """#!{python} -S
import json, os, socket, sys
with socket.socket(socket.AF_UNIX) as server:
    server.connect({address!r})
    socket.send_fds(server, [b"!"], [0, 1, 2])
    server.sendall(json.dumps([sys.argv, os.getcwd(), dict(os.environ)]).encode() + b"\\n")
    sys.exit(server.recv(1) != b"0")
"""


@contextlib.contextmanager
def warm_shell():
    """Yields `run(script, folder, **variables)`, which returns the standard output."""
    with tempfile.TemporaryDirectory() as stubs:
        address = f"{stubs}/socket"
        for name in (*COMMANDS, "python"):
            Path(stubs, name).write_text(STUB.format(python=sys.executable, address=address))
            Path(stubs, name).chmod(0o755)
        Path(stubs, "curl").symlink_to(shutil.which("false"))  # No test may download.
        path = os.pathsep.join([stubs, str(Path(sys.executable).parent), os.environ["PATH"]])

        def run(script, folder, **variables):
            variables = {name: str(value) for name, value in variables.items()}
            environment = os.environ | {"PATH": path, "VIRTUAL_ENV": ""} | variables
            command = ["bash", "-euo", "pipefail", "-c", script]
            done = subprocess.run(
                command, cwd=folder, env=environment, capture_output=True, text=True, input=""
            )
            assert done.returncode == 0, done.stderr[-3000:]
            return done.stdout

        with subprocess.Popen(
            [sys.executable, __file__, address], stdout=subprocess.PIPE
        ) as server:
            try:
                assert server.stdout.readline() == b"ready\n"
                yield run
            finally:
                server.kill()


def warm_up():
    """Pay once for what each fairseq command would: most of a tiny run is parsing its defaults."""
    import fairseq_ext  # noqa: F401

    # isort: split
    from fairseq import options
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf
    from hydra.core.override_parser.overrides_parser import OverridesParser

    parse = cache(OverridesParser.create().parse_rule)
    OverridesParser.parse_rule = lambda _, text, rule: copy.deepcopy(parse(text, rule))
    flags = ["data", "--arch", "transformer"]
    convert_namespace_to_omegaconf(
        options.parse_args_and_arch(options.get_training_parser(), flags)
    )
    gc.freeze()  # Each full collection would walk all that torch and fairseq import.


@cache
def _console_scripts():
    """Read the entry points of all installed packages, which is too slow for each command."""
    return entry_points(group="console_scripts")


def _run(command):
    if command != "python":
        return _console_scripts()[command].load()()
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
    return 0


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        _, standard_streams, _, _ = socket.recv_fds(self.request, 1, 3)
        for number, descriptor in enumerate(standard_streams):
            os.dup2(descriptor, number)
        sys.argv, folder, variables = json.loads(self.rfile.readline())
        os.chdir(folder)
        os.environ.update(variables)
        signal.alarm(300)  # A command that hangs fails.
        try:
            status = _run(Path(sys.argv[0]).name)
        except SystemExit as stop:
            status = stop.code
        except Exception:
            traceback.print_exc()
            status = 1
        sys.stdout.flush()
        sys.stderr.flush()
        self.wfile.write(b"1" if status else b"0")


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    pass


if __name__ == "__main__":
    import peft  # noqa: F401
    import torch._dynamo  # noqa: F401  # Each optimizer would import it.
    from transformers import AutoTokenizer, GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

    warm_up()
    _console_scripts()
    import fairseq_ext.nat.engines.export
    import fairseq_ext.workflows.plan  # noqa: F401

    with _Server(sys.argv[1], _Handler) as listener:
        print("ready", flush=True)
        listener.serve_forever()
