"""`--task chat`: training the model of a chat folder on its prompts."""

from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Optional, cast

import numpy as np
import torch
from fairseq.criterions import CRITERION_REGISTRY, FairseqCriterion
from fairseq.data import Dictionary, data_utils, iterators
from fairseq.dataclass import FairseqDataclass
from fairseq.tasks import FairseqTask, register_task
from omegaconf import II, DictConfig

from fairseq_ext.checkpoints.placement import computes_bfloat16, count_cards
from fairseq_ext.errors import InputError
from fairseq_ext.flags import flag, flag_of
from fairseq_ext.generate.generation import ANSWER_LENGTH, CACHE_POSITIONS
from fairseq_ext.hf.causal.chat_folder import ChatFolder
from fairseq_ext.hf.causal.model import ARCHITECTURE, CausalModel
from fairseq_ext.hf.weights import stored_precision
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.training.criterion import Log, Sample, check_range, fill_defaults
from fairseq_ext.unlikelihood.chat.answers import Answers, AnswerSettings, count_clean_answers
from fairseq_ext.unlikelihood.chat.dataset import ChatDataset, Draw, plan_rounds
from fairseq_ext.unlikelihood.chat.search import TrainingSearch
from fairseq_ext.unlikelihood.rules import find_rule
from fairseq_ext.unlikelihood.sequence_criterion import SequenceCriterion
from fairseq_ext.unlikelihood.token_criterion import TokenConfig, TokenCriterion

_CRITERION_DEFAULTS = {
    "ul_continuation_length": ANSWER_LENGTH,
    "ul_seq_rate": 1.0,
    "ul_candidates": "loop",
    "ul_seq_weight": 2.0,
    "ul_kl_weight": 1.0,
}
_OPENING_LENGTH = 8


@dataclass
class ChatConfig(FairseqDataclass):
    data: Optional[str] = flag(None, "the chat folder that import-hf made")
    answers_at_once: int = flag(64, "about how many prompts each process answers in one round")
    answer_reuse: int = flag(2, "the number of updates that learn from each answer")
    sampled_opening: Optional[int] = flag(
        None, "in training, sample so many tokens of each answer before going on greedily (8)"
    )
    repeat_bonus: float = flag(
        0.0, "in training, tempt every second answer to loop, by adding this to a repeat's logit"
    )
    quotations: float = flag(
        2.0, "add so many requests to quote a passage with a repeat to a batch, on average"
    )
    frames: float = flag(
        2.0, "add so many requests for JSON, tables, markup or code to a batch, on average"
    )
    stop_after_clean: int = flag(
        0, "stop when so many fresh answers in a row have had no loop; 0 never stops"
    )
    decode_max_tokens: int = flag(
        CACHE_POSITIONS, "the most positions in the cache of a decoding batch"
    )
    train_subset: str = II("dataset.train_subset")
    disable_validation: bool = II("dataset.disable_validation")
    cpu: bool = II("common.cpu")
    fp16: bool = II("common.fp16")
    bf16: bool = II("common.bf16")
    # The rows' sizes and the rounds depend on the criterion, and the reference on the adapters.
    criterion_settings: Any = II("criterion")
    model_settings: Any = II("model")

    @classmethod
    def from_namespace(cls, args: Namespace) -> "ChatConfig":
        return replace(super().from_namespace(args), criterion_settings=args, model_settings=args)


def _registered_name(cfg: DictConfig | Namespace, flag_name: str) -> str:
    """Return the name of a criterion or an architecture, which a namespace has under its flag."""
    return getattr(cfg, "_name", None) or getattr(cfg, flag_name)


def _criterion_class(cfg: DictConfig | Namespace) -> type:
    return CRITERION_REGISTRY.get(_registered_name(cfg, "criterion"), object)


class _TokenizerDictionary(Dictionary):
    """The tokenizer's symbols under its own ids. Padding is none of them."""

    def __init__(self, tokenizer: Any, end: int) -> None:
        super().__init__()
        self.indices = tokenizer.get_vocab()
        self.symbols = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
        self.count = [1] * len(self.symbols)
        self.nspecial = 0
        self.pad_index = NO_TOKEN
        self.eos_index = end


@register_task("chat", dataclass=ChatConfig)
class ChatTask(FairseqTask):
    """Trains a chat folder's model on its own answers to the prompts, and on any given ones."""

    cfg: ChatConfig
    rollout_source: Answers
    """Where the criterion gets its continuations."""

    def __init__(self, cfg: ChatConfig, **_: object) -> None:
        super().__init__(cfg)
        for name in ("answers_at_once", "answer_reuse", "decode_max_tokens"):
            check_range(cfg, name, 1)
        for name in ("sampled_opening", "repeat_bonus", "quotations", "frames", "stop_after_clean"):
            check_range(cfg, name, 0)
        self.folder = ChatFolder(Path(cfg.data or "."))
        template = self.folder.template
        self._dictionary = _TokenizerDictionary(template.tokenizer, template.ends[0])
        self._clean_answers = 0

    def loading_precision(self, has_adapters: bool) -> torch.dtype:
        """Choose the precision in which the folder's weights are loaded.

        Weights that train need single precision. Frozen ones keep to half precision, if they are
        stored so and the hardware is fast in it. Only bfloat16 is safe without a loss scale.
        """
        if self.cfg.fp16:
            return torch.float16
        if self.cfg.bf16:
            return torch.bfloat16
        if not has_adapters or stored_precision(self.folder.model_path) == torch.float32:
            return torch.float32
        cards = 0 if self.cfg.cpu else count_cards()
        return torch.bfloat16 if computes_bfloat16(cards) else torch.float32

    @property
    def _answer_length(self) -> int:
        """The most tokens of the model's own answers, or 0 if the criterion has it write none."""
        criterion = self.cfg.criterion_settings
        writes = issubclass(_criterion_class(criterion), SequenceCriterion)
        if not writes or criterion.ul_seq_rate == 0:
            return 0
        return criterion.ul_continuation_length or ANSWER_LENGTH

    @property
    def source_dictionary(self) -> Dictionary:
        return self._dictionary

    target_dictionary = source_dictionary

    def build_model(
        self, cfg: DictConfig | Namespace, from_checkpoint: bool = False
    ) -> CausalModel:
        if _registered_name(cfg, "arch") != ARCHITECTURE:
            raise InputError(f"--task chat needs --arch {ARCHITECTURE}")
        return super().build_model(cfg, from_checkpoint)

    def build_criterion(
        self, cfg: DictConfig | Namespace, from_checkpoint: bool = False
    ) -> TokenCriterion:
        criterion_class = _criterion_class(cfg)
        if not issubclass(criterion_class, TokenCriterion):
            raise InputError("--task chat needs --criterion unlikelihood_seq or unlikelihood_token")
        for name in ("ul_prefix_length", "ul_prefixes_per_row"):
            if getattr(cfg, name, None):
                raise InputError(f"--task chat gives whole prompts, so has no {flag_of(name)}")
        fill_defaults(cfg, **_CRITERION_DEFAULTS)
        settings = AnswerSettings(
            length=cfg.ul_continuation_length,
            search=self._training_search(cfg),
            max_tokens=self.cfg.decode_max_tokens,
            quotations=self.cfg.quotations,
            structured_texts=self.cfg.frames,
            train_subset=self.cfg.train_subset,
            has_adapters=bool(getattr(self.cfg.model_settings, "lora_rank", 0)),
        )
        self.rollout_source = Answers(self.folder, settings)
        return criterion_class(cast(TokenConfig, cfg), self)

    def _training_search(self, criterion_cfg: DictConfig | Namespace) -> TrainingSearch:
        """Say how answers are varied in training. Detours take the place of both ways."""
        given = self.cfg.sampled_opening
        has_rule = issubclass(_criterion_class(criterion_cfg), SequenceCriterion)
        if has_rule and find_rule(criterion_cfg.ul_candidates).takes_detours:
            if given:
                raise InputError(
                    "--ul-candidates completion varies the answers by its detours, so takes no "
                    "--sampled-opening"
                )
            return TrainingSearch(opening=0, bonus=0.0)
        opening = _OPENING_LENGTH if given is None else given
        return TrainingSearch(opening, self.cfg.repeat_bonus)

    def reduce_metrics(self, logging_outputs: list[Log], criterion: FairseqCriterion) -> None:
        super().reduce_metrics(logging_outputs, criterion)
        Answers.reduce_metrics(logging_outputs)
        self._clean_answers = count_clean_answers(self._clean_answers, logging_outputs)

    def reason_to_stop(self) -> str | None:
        """Say why the training is complete, if it is. `compat.early_stop` asks at each update."""
        if 0 < self.cfg.stop_after_clean <= self._clean_answers:
            return f"the last {self._clean_answers} fresh answers had no loop"
        return None

    def build_generator(self, *_: object, **__: object) -> None:
        raise InputError("to see a chat model's answers, run `fairseq-ext evaluate-lm --show N`")

    def load_dataset(self, split: str, task_cfg: object = None, **_: object) -> None:
        if not (split == self.cfg.train_subset or self.folder.has_split(split)):
            if not task_cfg and self.cfg.disable_validation:
                return  # fairseq-train 0.12.2 asks for the split all the same.
            raise InputError(
                f"{self.folder.path} has no split named '{split}'; train with --disable-validation"
            )
        conversations = self.folder.conversations(split)
        examples = [self.folder.template.encode(conversation) for conversation in conversations]
        dataset = ChatDataset(examples, self._answer_length)
        self.datasets[split] = dataset
        if not (self._answer_length or dataset.has_answers):
            raise InputError(
                f"the {split} split has no answers to take the likelihood of; use --criterion "
                "unlikelihood_seq, with --ul-seq-rate above 0"
            )

    def train_step(self, sample: Sample, *args: Any, ignore_grad: bool = False, **kw: Any) -> Any:
        """Tell the rollout source whether the batch is a dummy, and train on it.

        A rank that has run out of data replays a batch, which must not cost a round.
        """
        sample = sample | {"is_dummy": ignore_grad}
        return super().train_step(sample, *args, ignore_grad=ignore_grad, **kw)

    def get_batch_iterator(
        self,
        dataset: ChatDataset,
        max_tokens: int | None = None,
        max_sentences: int | None = None,
        seed: int = 1,
        num_shards: int = 1,
        shard_id: int = 0,
        epoch: int = 1,
        **_: object,
    ) -> iterators.EpochBatchIterator:
        """Batch a split by size, and in training order the batches in rounds.

        No row is left out: one that is longer than `max_tokens` is a batch of its own.
        """
        in_training = dataset is self.datasets.get(self.cfg.train_subset)
        sizes = np.minimum(dataset.sizes, max_tokens) if max_tokens else dataset.sizes
        batches = data_utils.batch_by_size(
            dataset.ordered_indices(),
            num_tokens_fn=sizes.__getitem__,
            max_tokens=max_tokens,
            max_sentences=max_sentences,
        )

        def plan(_: ChatDataset, epoch: int) -> list[list[Draw]]:
            passes = self.cfg.answer_reuse if self._answer_length else 1
            generator = np.random.default_rng([seed, epoch])
            return plan_rounds(
                batches,
                epoch,
                generator,
                size=self.cfg.answers_at_once,
                passes=passes,
                ranks=num_shards,
            )

        return iterators.EpochBatchIterator(
            dataset,
            dataset.collater,
            plan if in_training else batches,
            num_shards=num_shards,
            shard_id=shard_id,
            epoch=epoch,
            disable_shuffling=True,
        )
