"""The work of `fairseq-ext evaluate-lm`: choosing the kind of data, and the rows of the table."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from fairseq_ext.chat_logs.conversations import read_conversations
from fairseq_ext.chat_logs.records import has_log_name
from fairseq_ext.checkpoints.placement import Placement, choose_placement
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.data.text_folder import TextFolder
from fairseq_ext.errors import InputError
from fairseq_ext.evaluate.driver import Data, evaluate
from fairseq_ext.evaluate.prompts import Prompts
from fairseq_ext.evaluate.report import Report
from fairseq_ext.evaluate.running_text import RunningText
from fairseq_ext.evaluate.table import Model, Settings, Table
from fairseq_ext.evaluate.translations import Translations
from fairseq_ext.files.staging import staged
from fairseq_ext.files.text import find_text
from fairseq_ext.generate.rules import GenerationConfig
from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.gpu.guard import fast_paths
from fairseq_ext.hf.causal.chat_folder import ChatFolder, is_chat_folder
from fairseq_ext.hf.pretrained import is_checkpoint, load_config

_ALL_SEARCHES = (
    "greedy",
    "beam:10",
    "top-k:3",
    "top-k:50",
    "nucleus:0.3",
    "nucleus:0.9",
    "greedy+block:4",
)
"""What `--search all` stands for."""


@dataclass(frozen=True)
class EvaluateLmSettings:
    COMMAND: ClassVar[str] = "evaluate-lm"

    folder: Path
    """A chat folder, a data-bin, a translation folder, or a file of prompts."""
    _: KW_ONLY
    source_lang: str | None = None
    target_lang: str | None = None
    path: list[str | Path] = field(default_factory=list)
    """Checkpoints and Hugging Face models."""
    compare: list[Path] = field(default_factory=list)
    search: list[str] = field(default_factory=list)
    rival: list[str] = field(default_factory=list)
    against: int = 1
    measuring: Settings = field(default_factory=Settings)
    prompts: Path | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    html: Path | None = None
    cpu: bool = False
    fp16: bool = False
    bf16: bool = False
    plain_gpu: bool = False


def evaluate_language_models(
    settings: EvaluateLmSettings, show: Callable[[Table], None] | None = None
) -> Table:
    """Measure how well models predict, and how much their text repeats and loops.

    `show` gets the table before the HTML page is written, so that a full disk cannot lose both.
    """
    models = _list_models(settings)
    files = list(dict.fromkeys(settings.compare))
    row_count = sum(len(model.searches) for model in models) + len(files)
    if not row_count:
        raise InputError("give a model as --path, or its text as --compare")
    if settings.against > row_count:
        raise InputError(f"--against {settings.against}: there are only {row_count} rows")
    if settings.html and settings.html.is_dir():
        raise InputError(f"--html {settings.html} is a folder; name a file")
    data = _open_data(settings, [model.path for model in models])
    page = Report() if settings.html else None

    with fast_paths(not settings.plain_gpu), without_cudnn_attention():
        table = evaluate(data, models, files)
    if row_count > 1:
        table.test_against(table.systems[settings.against - 1])

    if show:
        show(table)
    if page and settings.html:
        with staged(settings.html.resolve()) as draft:
            draft.write_text(page.render(table), "utf-8")
    return table


def _parse_searches(names: list[str]) -> dict[str, GenerationConfig]:
    expanded: list[str] = []
    for name in names:
        if name == "all":
            expanded += _ALL_SEARCHES
        else:
            expanded.append(name)
    return {name: GenerationConfig.parse(name) for name in expanded}


def _list_models(settings: EvaluateLmSettings) -> list[Model]:
    """List each model once, with its searches. Only the first gets the rivals' too."""
    searches = _parse_searches(settings.search or ["greedy"])
    for name in settings.path:
        if not is_checkpoint(name):
            load_config(str(name))
        elif not Path(name).is_file():
            raise InputError(f"there is no checkpoint at {name}")
    rivals = _parse_searches(settings.rival)

    models: list[Model] = []
    for path in dict.fromkeys(Path(name) for name in settings.path):
        own_searches = searches if models else searches | rivals
        models.append(Model(str(path), own_searches))
    return models


def _open_data(settings: EvaluateLmSettings, model_paths: list[str]) -> Data:
    """Open the data as prompts, translations or running text, whichever it holds."""
    path = settings.folder
    placement = choose_placement(settings.cpu, settings.fp16, settings.bf16)
    if settings.prompts and not is_chat_folder(path):
        raise InputError(f"--prompts needs a chat folder, which {path} is not")
    if is_chat_folder(path) or path.is_file() or has_log_name(path):
        return _open_prompts(settings, model_paths, placement)

    has_only_languages = any(path.glob("dict.*.txt")) and not (path / "dict.txt").exists()
    if settings.source_lang or has_only_languages:
        folder = PreparedFolder(path, settings.source_lang, settings.target_lang)
        return Translations(folder, settings.measuring, placement)
    own_copy = replace(settings.measuring)  # Running text fills its size of a block in.
    return RunningText(TextFolder(path), own_copy, placement)


def _open_prompts(
    settings: EvaluateLmSettings, model_paths: list[str], placement: Placement
) -> Prompts:
    """Read the prompts of a chat folder's split, or those of a file."""
    measuring = settings.measuring
    template_kwargs = settings.chat_template_kwargs
    folder = None
    if settings.folder.is_dir():
        folder = ChatFolder(settings.folder)
        template_kwargs = folder.template_kwargs | template_kwargs
        folder.template.check_variables(template_kwargs)

    if folder and not settings.prompts:
        conversations = folder.conversations(measuring.split, template_kwargs)
    else:
        file = find_text(settings.prompts or settings.folder)
        measuring = replace(measuring, split=file.name)
        conversations = read_conversations(file, template_kwargs)
    return Prompts(folder, conversations, model_paths, measuring, placement)
