"""The `fairseq-ext` command. Results go to standard output, and all else to standard error."""

import argparse
import errno
import importlib
import logging
import os
import sys

from fairseq_ext.errors import InputError

_COMMANDS = (
    "prepare",
    "distill",
    "align",
    "align-text",
    "translate",
    "explain",
    "evaluate-mt",
    "repetition",
    "evaluate-lm",
    "import-hf",
    "export-hf",
    "model-flags",
    "path",
    "doctor",
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fairseq-ext", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    logging.basicConfig(format="%(levelname)s: %(message)s", stream=sys.stderr)
    logging.getLogger("fairseq_ext").setLevel(logging.INFO)
    try:
        args.run(args)
        sys.stdout.flush()
        return 0
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError) as error:
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        message = f"{error}; free some space and run the command again" if full else str(error)
    except KeyboardInterrupt:
        return 130
    # Out here the exception is gone, so the progress bars that it held have ended their lines.
    print(f"fairseq-ext: error: {message}", file=sys.stderr)
    return 1
