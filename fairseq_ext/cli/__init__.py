"""The `fairseq-ext` command. Results go to standard output, and all else to standard error."""

import argparse
import errno
import io
import logging
import os
import sys
import warnings

from fairseq_ext.cli import user_dir
from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.files.display import printable
from fairseq_ext.memory import is_out_of_memory
from fairseq_ext.workflows.user_dir import COMMANDS as COMMANDS_WITH_USER_DIR

_COMMANDS = {
    "make-student": "Make a fast one-pass translator from a teacher and source text alone.",
    "prepare": "Turn raw parallel text, or source text alone, into a prepared folder.",
    "split-text": "Cut running text into distinct sentences, and hold some out.",
    "translate-hf": "Translate the files of split-text with any Hugging Face translator.",
    "distill": "Add a teacher's translations of the training sources to a prepared folder.",
    "trim": "Cut a teacher's large vocabulary down to what a distilled folder needs.",
    "align": "Add fertilities to a prepared folder.",
    "align-text": "Print source-target links, counted from 0, for lines of 'source ||| target'.",
    "export": "Write a student as a folder that runs without PyTorch, or as a slim checkpoint.",
    "export-data": "Write the distilled corpus as a plain data-bin, for any fairseq model.",
    "translate": "Translate raw text from standard input, line for line.",
    "explain": "Draw how one sentence is translated: fertilities, copies, output and candidates.",
    "evaluate-mt": "Print BLEU, chrF and speed for a teacher, one pass and NPD.",
    "cure": "Cure a Hugging Face chat model of looping, from your prompts, and measure it.",
    "repetition": "List the answers of a log that loop, and measure how much they repeat.",
    "evaluate-lm": "Print how well models predict, and how much their text repeats and loops.",
    "import-hf": "Make a teacher of a Hugging Face translator, or a folder to train a model on.",
    "export-hf": "Write a model that came from import-hf as a folder that transformers loads.",
    "model-flags": "Print the fairseq-train flags that rebuild a checkpoint's model.",
    "path": "Print the folder to give to fairseq's --user-dir.",
    "doctor": "Print versions, devices and the repairs in force; with --gpu, try the card.",
}

# The statuses that a shell gives a program which a signal has ended.
_INTERRUPTED = 130
_BROKEN_PIPE = 141


class _PrintableFormatter(logging.Formatter):
    """Spells out the control characters of a message, which may quote the user's text."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    """Parse a command line. Only its own command is imported, since most of them import torch."""
    called = argv[0] if argv else None
    parser = argparse.ArgumentParser(prog="fairseq-ext", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, text in _COMMANDS.items():
        command = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        if name == called:
            module = require(f"{__name__}.{name.replace('-', '_')}")
            module.add_arguments(command)
            if name in COMMANDS_WITH_USER_DIR:
                user_dir.add_user_dir(command)
            command.set_defaults(run=module.run, user_dir=None)
    return parser.parse_args(argv)


def run_command(argv: list[str]) -> None:
    """Run a command in this process, and let its exceptions through."""
    args = _parse_arguments(argv)
    if args.user_dir:
        user_dir.import_user_dir(args.user_dir)
    args.run(args)


def _set_up_output() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_PrintableFormatter("%(levelname)s: %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("fairseq_ext").setLevel(logging.INFO)
    # PyTorch's note on how fairseq calls it, which no user can act on.
    warnings.filterwarnings("ignore", "Support for mismatched key_padding_mask")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Results are UTF-8 in any locale, as input is.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")


def main(argv: list[str] | None = None) -> int:
    """Run a command and return its exit status. A fault that the user can mend gets one line."""
    _set_up_output()
    try:
        run_command(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
        return 0
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        # Python flushes standard output as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (InputError, OSError) as error:
        message = str(error)
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            message += "; free some space and run the command again"
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        message = "the GPU ran out of memory; free it of other work, or use --cpu"
    except KeyboardInterrupt:
        return _INTERRUPTED
    # Out here the exception is gone, so the progress bars that it held have ended their lines.
    print(f"fairseq-ext: error: {printable(message)}", file=sys.stderr)
    return 1
