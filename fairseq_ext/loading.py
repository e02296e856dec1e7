"""Repairing fairseq and registering with it, at the moment that it is loaded.

Registration imports much of the plugin. If one of those modules were the first to import fairseq,
it would be asked for its names before it had them. So each package that registration uses imports
fairseq in its `__init__.py`.
"""

import logging
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# fairseq never imports a plugin's criterions, and skips a plugin that is already imported.
_REGISTERED = (
    "unlikelihood.token_criterion",
    "unlikelihood.sequence_criterion",
    "unlikelihood.chat.task",
    "transformer.special_tokens",
    "nat.student.architectures",
    "nat.training.fertility_criterion",
    "nat.training.finetune_criterion",
    "nat.training.task",
)


def attach_to_libraries() -> None:
    """Prepare torch and fairseq for the plugin: now if they are imported, or else once they are."""
    _when_imported("torch", _allow_checkpoints)
    _when_imported("fairseq", _repair_and_register)


def _when_imported(module_name: str, action: Callable[[], None]) -> None:
    if sys.modules.get(module_name):
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(module_name, action))


def _allow_checkpoints() -> None:
    import_module("fairseq_ext.compat.safe_loading").allow_checkpoints()


def _repair_and_register() -> None:
    import_module("fairseq_ext.compat").apply_repairs()
    for name in _REGISTERED:
        import_module(f"fairseq_ext.{name}")


class _AfterImport:
    """A finder that leaves one module to the other finders, and acts once it has been imported."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        # Another finder of this kind, such as a monitoring library's, may ask all finders again.
        self._name = ""
        try:
            spec = _ask_all_finders(name, path, target)
        finally:
            self._name = name
        if spec and spec.loader:
            spec.loader = _ActingLoader(spec.loader, self._action)  # type: ignore[assignment]
        return spec


def _ask_all_finders(
    name: str, path: Sequence[str] | None, target: ModuleType | None
) -> ModuleSpec | None:
    for finder in sys.meta_path:
        if not hasattr(finder, "find_spec"):
            continue
        if spec := finder.find_spec(name, path, target):
            return spec
    return None


class _ActingLoader:
    """Stands in for a module's own loader until that has run, and then calls the action."""

    def __init__(self, loader: Any, action: Callable[[], None]) -> None:
        self._loader = loader
        self._action = action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = self._loader
        module.__spec__.loader = self._loader
        # Importing fairseq sets a root logger that has no handler to DEBUG, for the whole program.
        placeholder = logging.NullHandler()
        logging.root.addHandler(placeholder)
        try:
            self._loader.exec_module(module)
        finally:
            logging.root.removeHandler(placeholder)
        self._action()
