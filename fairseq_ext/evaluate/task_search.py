"""Any fairseq translator on one split, with its own task, dataset and generator."""

import copy
import inspect
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import fairseq
import torch
from fairseq import tasks, utils
from fairseq.data import RoundRobinZipDatasets
from fairseq.models import BaseFairseqModel, FairseqEncoderModel, FairseqLanguageModel
from fairseq.sequence_generator import SequenceGenerator
from fairseq.tasks import TASK_REGISTRY, FairseqTask
from omegaconf import open_dict
from torch import nn

from fairseq_ext.checkpoints.placement import Placement
from fairseq_ext.checkpoints.reading import Checkpoint, read_state, single_precision
from fairseq_ext.compat.checked_loading import always_safe
from fairseq_ext.compat.unknown_model import UNREGISTERED
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.errors import InputError, overflow
from fairseq_ext.evaluate.generate_flags import GenerateFlags, is_stock
from fairseq_ext.evaluate.quality import first_usable, without_repeats
from fairseq_ext.files.display import one_line
from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.memory import is_out_of_memory
from fairseq_ext.nat.engines.generator import watch_overflow
from fairseq_ext.runtime.batching import Output, Row, System, translate_rows
from fairseq_ext.tokenization.special_ids import BOS, EOS, PAD, UNK


class Line(list[int]):
    """A source's tokens, with its number in the split, by which a task's dataset knows it."""

    def __init__(self, tokens: list[int], number: int) -> None:
        super().__init__(tokens)
        self.number = number


def translation_task(checkpoint: Checkpoint) -> type[FairseqTask]:
    """Find the class of a checkpoint's task, and refuse a model that is no translator."""
    name = _task_name(checkpoint)
    if name not in TASK_REGISTRY:
        raise InputError(f"{checkpoint.path} was trained with --task {name}, {UNREGISTERED}")
    task = TASK_REGISTRY[name]
    has_one_side = issubclass(checkpoint.model_class, FairseqLanguageModel | FairseqEncoderModel)
    has_no_source = is_stock(task) and not hasattr(checkpoint.cfg.task, "source_lang")
    if has_one_side or has_no_source:
        raise InputError(
            f"{checkpoint.path} is a {checkpoint.architecture} model of the task {name}, and no "
            "translator; for a language model use evaluate-lm"
        )
    return task


def _task_name(checkpoint: Checkpoint) -> str | None:
    """Return the name of a checkpoint's task, from Hydra's settings or from argparse's."""
    saved = checkpoint.cfg.task
    return getattr(saved, "_name", None) or getattr(saved, "task", None)


class TaskSearch(System):
    """Decodes as `fairseq-generate` does, but in the caller's batches of `lines`.

    The task's own dataset makes each batch, so a source has the tokens and the padding side that
    the model has trained with. Building the search tries it on one line.
    """

    engine = "fairseq"

    def __init__(
        self,
        checkpoint: Checkpoint,
        flags: GenerateFlags,
        folder: PreparedFolder,
        split: str,
        placement: Placement,
    ) -> None:
        self._path = checkpoint.path
        self._device = placement.device
        self._removes_repeats = flags.removes_repeats
        self._vocabulary_size = len(folder.target_dictionary)
        rows = folder.sources(split)
        self.lines = [Line(rows[number].tolist(), number) for number in range(len(rows))]

        settings = flags.generation_settings()
        with self._failures_as_input_errors(), always_safe(), utils.set_torch_seed(flags.seed):
            self._task = _set_up_task(checkpoint, folder, flags)
            self._model = _load_model(checkpoint, self._task)
            self._model.to(placement.device, placement.dtype)
            self._load_dataset(checkpoint, split)
            self._model.prepare_for_inference_(Namespace(generation=settings))
            settings.names_read.discard("beam")  # Every model is told it, whatever its search.
            self._generator = self._task.build_generator(
                [self._model], settings, extra_gen_cls_kwargs={}
            )
            self._stripped = {BOS, PAD, EOS}
            self._stripped.update(getattr(self._generator, "symbols_to_strip_from_output", ()))
            self.source_limit = self._find_source_limit()
            if placement.dtype == torch.float16:
                self._watch_output_layers()
            # A generator may keep the settings, and read them only as it decodes.
            translate_rows(self, first_usable(self, self.lines), 1)
        flags.check_used(settings.names_read, self._generator, self._model)

        self.settings = flags.describe(settings.names_read)
        self.signature = (
            f"arch:{checkpoint.architecture}|task:{_task_name(checkpoint)}"
            f"|generator:{type(self._generator).__name__}|fairseq:{fairseq.__version__}"
        )

    @contextmanager
    def _failures_as_input_errors(self) -> Iterator[None]:
        """Put a failure in one line. fairseq asserts where flags and a model do not suit."""
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = one_line(f"{type(error).__name__}: {error}")
            raise InputError(
                f"fairseq cannot decode with {self._path} ({cause}); check its --generate-flags, "
                "or run fairseq-generate for the traceback"
            ) from error

    def _load_dataset(self, checkpoint: Checkpoint, split: str) -> None:
        self._task.load_dataset(split, task_cfg=checkpoint.cfg.task)
        self._dataset = self._task.dataset(split)
        if isinstance(self._dataset, RoundRobinZipDatasets):  # It numbers its lines by length.
            self._dataset = self._dataset.datasets[self._dataset.eval_key]
        if len(self._dataset) != len(self.lines):
            raise InputError(
                f"the task of {self._path} reads {len(self._dataset)} sentences from the {split} "
                f"split, which has {len(self.lines)}; score its output with --compare"
            )
        if getattr(self._dataset, "supports_prefetch", False):
            self._dataset.prefetch(range(len(self.lines)))

    def _find_source_limit(self) -> int:
        """Count the source tokens that fit the model beside those that the task adds."""
        limit = utils.resolve_max_positions(self._task.max_positions(), self._model.max_positions())
        if isinstance(limit, dict):  # A multilingual model has one for each pair.
            limit = min(limit.values())
        if isinstance(limit, Sequence):  # The source's comes before the target's.
            limit = limit[0]
        longest = max(self.lines, key=len)
        if limit is None:
            return len(longest)
        added_tokens = _source_width(self._collate([longest.number])) - len(longest)
        return int(limit) - added_tokens

    def _watch_output_layers(self) -> None:
        """Make each layer that scores the vocabulary report an overflow of half precision."""
        for layer in self._model.modules():
            is_linear = isinstance(layer, nn.Linear)
            if is_linear and layer.out_features == len(self._task.target_dictionary):
                watch_overflow(layer, self._path)

    def _collate(self, numbers: list[int]) -> dict[str, Any]:
        return self._dataset.collater([self._dataset[number] for number in numbers])

    @torch.inference_mode()
    @without_cudnn_attention()
    def translate(self, sources: Sequence[Row]) -> list[Output]:
        numbers = [source.number for source in sources if isinstance(source, Line)]
        with self._failures_as_input_errors():
            sample = self._collate(numbers)
            order = sample["id"].tolist()  # A collater sorts its batch.
            width = _source_width(sample)
            sample = utils.apply_to_sample(lambda tensor: tensor.to(self._device), sample)
            rankings = self._task.inference_step(self._generator, [self._model], sample)
            best = {number: ranked[0] for number, ranked in zip(order, rankings, strict=True)}
            return [self._to_output(best[number], width) for number in numbers]

    def _to_output(self, hypothesis: dict[str, Any], source_width: int) -> Output:
        """Take a hypothesis without what `fairseq-generate` strips, wherever that stands."""
        written = hypothesis["tokens"].tolist()
        score = hypothesis.get("score")
        # The mean score of no tokens is NaN too.
        if written and score is not None and torch.as_tensor(score).isnan():
            raise overflow(self._path)
        kept = (token for token in written if token not in self._stripped)
        # A task may have added symbols of its own, such as <mask>, to the dictionary.
        tokens = [token if token < self._vocabulary_size else UNK for token in kept]
        if self._removes_repeats:
            tokens = without_repeats(tokens)
        return Output([*tokens, EOS], self._is_cut_short(len(written), source_width))

    def _is_cut_short(self, length: int, source_width: int) -> bool:
        """Tell whether an output of this length was ended by the beam search's limit."""
        generator = self._generator
        if not isinstance(generator, SequenceGenerator) or generator.match_source_len:
            return False
        allowed = int(generator.max_len_a * source_width + generator.max_len_b)
        return length > min(allowed, generator.max_len - 1)


def _source_width(sample: dict[str, Any]) -> int:
    return sample["net_input"]["src_tokens"].size(1)


def _set_up_task(
    checkpoint: Checkpoint, folder: PreparedFolder, flags: GenerateFlags
) -> FairseqTask:
    """Set up a checkpoint's task with the settings that it saved, but on this folder."""
    settings = copy.deepcopy(checkpoint.cfg.task)
    changes = {
        "data": str(folder.path),
        "source_lang": folder.source_lang,
        "target_lang": folder.target_lang,
        "dataset_impl": None,  # fairseq then finds the folder's own.
        "eval_bleu": False,
        "load_alignments": False,
        "num_batch_buckets": 0,
        "required_seq_len_multiple": 1,
    }
    for name, value in changes.items():
        if hasattr(settings, name):
            setattr(settings, name, value)
    if isinstance(settings, Namespace):
        vars(settings).update(flags.task_settings)
        return tasks.setup_task(settings)
    # The task may have gained or lost settings since it saved these.
    with open_dict(settings):
        settings.update(flags.task_settings)
    return tasks.setup_task(settings, from_checkpoint=True)


@single_precision()
def _load_model(checkpoint: Checkpoint, task: FairseqTask) -> BaseFairseqModel:
    """Let the task build the model, and load its weights."""
    state = {}
    if not (is_stock(type(task)) and is_stock(checkpoint.model_class)):
        state = read_state(checkpoint.path)  # A lab's code may decode by how far it has trained.
    if "task_state" in state:
        task.load_state_dict(state["task_state"])
    if "from_checkpoint" in inspect.signature(task.build_model).parameters:
        model = task.build_model(checkpoint.cfg.model, from_checkpoint=True)
    else:
        model = task.build_model(checkpoint.cfg.model)
    if history := state.get("optimizer_history"):
        model.set_num_updates(history[-1].get("num_updates", 0))
    # With frozen weights, torch takes a step's output layer row by row, which is slow.
    return checkpoint.load_into(model).requires_grad_()
