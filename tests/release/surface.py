"""What programs can rely on: flags, public names and their arguments.

Run with a release first on PYTHONPATH, this prints that release's record, as in `0b21500.json`.
"""

import argparse
import contextlib
import inspect
import json
from unittest import mock

import fairseq_ext
from fairseq_ext import cli, ops

# isort: split
from fairseq import criterions, models, tasks

COMMANDS = """prepare distill align align-text translate explain evaluate-mt repetition evaluate-lm
    import-hf export-hf model-flags path doctor""".split()  # noqa: SIM905
CRITERIONS = ("unlikelihood_token", "unlikelihood_seq", "nat_fertility_loss", "nat_finetune")
ARCHITECTURES = ("nat_fertility", "nat_fertility_iwslt", "nat_fertility_small")


def _flags(parser):
    return {
        name: {
            "default": str(action.default),
            "values": str(action.nargs),
            "required": action.required,
            "choices": sorted(action.choices or []),
        }
        for number, action in enumerate(parser._actions)
        for name in action.option_strings or [f"positional {number}"]
        if action.dest != "help"
    }


def command_flags(name):
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as shown,
        contextlib.suppress(SystemExit),
    ):
        cli.main([name, "--help"])
    return _flags(shown.call_args.args[0])


def _added(ours, stock=None):
    """The flags that a registered class has beyond those of fairseq's class."""
    parsers = argparse.ArgumentParser(), argparse.ArgumentParser()
    ours.add_args(parsers[0])
    if stock:
        stock.add_args(parsers[1])
    found, known = map(_flags, parsers)
    return {name: flag for name, flag in found.items() if name not in known}


def flags():
    task, model = tasks.TASK_REGISTRY, models.ARCH_MODEL_REGISTRY
    return {
        **{name: command_flags(name) for name in COMMANDS},
        **{name: _added(criterions.CRITERION_REGISTRY[name]) for name in CRITERIONS},
        **{f"--arch {name}": _added(model[name], model["transformer"]) for name in ARCHITECTURES},
        "translation_distill": _added(task["translation_distill"], task["translation"]),
    }


def signatures():
    """Each argument's name, kind and default."""
    translator = fairseq_ext.Translator
    public = {name: getattr(ops, name) for name in ops.__all__ if callable(getattr(ops, name))}
    public |= {"Translator": translator, "translate": translator.translate}
    public |= {"stream": translator.stream}
    return {
        name: [
            [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
            for p in inspect.signature(function).parameters.values()
        ]
        for name, function in public.items()
    }


if __name__ == "__main__":
    record = {"flags": flags(), "signatures": signatures()}
    parts = (
        f' "{part}": {{\n'
        + ",\n".join(f'  "{name}": {json.dumps(entry)}' for name, entry in entries.items())
        + "\n }"
        for part, entries in record.items()
    )
    print("{", ",\n".join(parts), "}", sep="\n")
