"""One model's own flags of `fairseq-generate`: parsing them, and refusing those without effect."""

import difflib
import inspect
import shlex
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NoReturn

from fairseq import options
from fairseq.dataclass.configs import GenerationConfig
from fairseq.iterative_refinement_generator import IterativeRefinementGenerator
from fairseq.models import BaseFairseqModel
from fairseq.sequence_generator import SequenceGenerator
from fairseq.tasks import FairseqTask

from fairseq_ext.errors import InputError
from fairseq_ext.flags import flag_of

_DEFAULTS = asdict(GenerationConfig())
_DEFAULT_SEED = 1
_NOT_FOR_A_ROW = (
    "nbest",
    "sacrebleu",
    "score_reference",
    "print_alignment",
    "print_step",
    "retain_iter_history",
    "replace_unk",
    "prefix_size",
    "constraints",
    "lm_path",
    "lm_weight",
    "iter_decode_with_external_reranker",
    "no_seed_provided",
)
"""These ask for more than the best translation, or need more than one model and a source."""
_FOR_ANY_GENERATOR = ("seed", "nat_remove_repeats")
_MAIN_SETTINGS = ("beam", "iter_decode_max_iter")
"""A row's name has those that its generator reads, even at their defaults."""


def is_stock(code: type | Callable[..., object]) -> bool:
    """Tell whether a class or function comes from fairseq or this plugin, and not from a lab."""
    return code.__module__.partition(".")[0] in ("fairseq", "fairseq_ext")


class WatchedSettings(Namespace):
    """The generation settings, which keep the names of those that anything has read."""

    __slots__ = ("names_read",)

    def __init__(self, values: dict[str, Any]) -> None:
        self.names_read: set[str] = set()
        super().__init__(**values)

    def __getattribute__(self, name: str) -> Any:
        names_read = super().__getattribute__("names_read")
        if name == "__dict__":  # As for `vars(settings)`, which may go on to use any of them.
            names_read.update(_DEFAULTS)
        elif name in _DEFAULTS:
            names_read.add(name)
        return super().__getattribute__(name)


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"--generate-flags of {self.prog}: {message}")


def _build_parser(task: type[FairseqTask], model_name: str) -> ArgumentParser:
    """Make a parser of the flags of a search and of a task, whose result has only those given."""
    parser = _Parser(model_name, add_help=False, allow_abbrev=False, conflict_handler="resolve")
    options.add_generation_args(parser)
    task.add_args(parser)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--nat-remove-repeats", action="store_true")
    for action in parser._actions:
        action.default = SUPPRESS
        action.required = False
    return parser


class GenerateFlags:
    """The flags that were given for one row. All others have `fairseq-generate`'s defaults."""

    def __init__(self, words: list[str], task: type[FairseqTask], model_name: str) -> None:
        self._words = words
        self._model_name = model_name
        parsed, unknown = _build_parser(task, model_name).parse_known_args(words)
        self._given: dict[str, Any] = vars(parsed)
        self._task_setting_names = _changeable_settings(task)

        if unknown:
            self._refuse_foreign(unknown[0], _spelling_hint(unknown[0]))
        if "data" in self._given:
            self._refuse_foreign(self._given["data"])
        for name in self._given:
            if not self._is_allowed(name):
                self._refuse_foreign(flag_of(name))

    def _is_allowed(self, name: str) -> bool:
        steers_search = name in _DEFAULTS and name not in _NOT_FOR_A_ROW
        return steers_search or name in _FOR_ANY_GENERATOR or name in self._task_setting_names

    def _refuse_foreign(self, word: str, hint: str = "") -> NoReturn:
        raise InputError(
            f"--generate-flags of {self._model_name} cannot take {word}: it takes only those flags "
            f"of fairseq-generate that steer one model's search for its best translation{hint}"
        )

    @property
    def seed(self) -> int:
        return self._given.get("seed", _DEFAULT_SEED)

    @property
    def removes_repeats(self) -> bool:
        return "nat_remove_repeats" in self._given

    @property
    def task_settings(self) -> dict[str, Any]:
        names = self._task_setting_names
        return {name: value for name, value in self._given.items() if name in names}

    def generation_settings(self) -> WatchedSettings:
        values = {name: self._given.get(name, default) for name, default in _DEFAULTS.items()}
        return WatchedSettings(values)

    def describe(self, names_read: set[str]) -> str:
        """Write the flags as they were given, after the defaults of the main settings."""
        words = []
        for name in _MAIN_SETTINGS:
            if name in names_read and name not in self._given:
                words += [flag_of(name), str(_DEFAULTS[name])]
        return shlex.join(words + self._words)

    def check_used(self, names_read: set[str], generator: object, model: BaseFairseqModel) -> None:
        """Refuse a flag that nothing has read, or that fairseq reads and then passes over."""
        idle = set(_DEFAULTS) - names_read
        if type(generator) in (SequenceGenerator, IterativeRefinementGenerator):
            idle |= self._ignored_settings(model)
        for name in self._given:
            if name in idle:
                raise InputError(
                    f"{flag_of(name)} would do nothing for {self._model_name}, which decodes with "
                    f"{type(generator).__name__}, given {shlex.join(self._words)}; leave it out"
                )

    def _ignored_settings(self, model: BaseFairseqModel) -> set[str]:
        """Name the settings that a stock generator ignores, for this model and the other flags."""
        given = self._given
        idle = set()
        if not ("sampling" in given or "retain_dropout" in given):
            idle.add("seed")
        if "diverse_beam_groups" not in given:
            idle.add("diverse_beam_strength")
        if "unnormalized" in given:
            idle.add("lenpen")
        if "match_source_len" in given:
            idle |= {"max_len_a", "max_len_b"}
        forward_decoder = getattr(model, "forward_decoder", None)
        if forward_decoder is not None and is_stock(forward_decoder):
            idle.add("decoding_format")
            if "eos_penalty" not in inspect.signature(forward_decoder).parameters:
                idle.add("iter_decode_eos_penalty")
        return idle


def _spelling_hint(word: str) -> str:
    """Suggest the flag of a search that a word nearly spells, as the end of a message."""
    flags = [flag_of(name) for name in _DEFAULTS if name not in _NOT_FOR_A_ROW]
    name, _, _ = word.partition("=")
    close = difflib.get_close_matches(name, flags, n=1, cutoff=0.8)
    return f". Did you mean {close[0]}?" if close else ""


def _changeable_settings(task: type[FairseqTask]) -> set[str]:
    """Name a task's settings that a row may change: the padding side, and those a lab has added."""
    stock_bases = [base for base in task.__mro__ if is_stock(base)]
    added = _setting_names(task) - _setting_names(stock_bases[0])
    return (added | {"left_pad_source"}) - {"source_lang", "target_lang"}


def _setting_names(task: type[FairseqTask]) -> set[str]:
    parser = ArgumentParser()
    task.add_args(parser)
    return {action.dest for action in parser._actions}
