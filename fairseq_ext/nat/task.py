"""`translation_distill`: translation with distilled targets, fertilities and a teacher."""

import logging
from argparse import Namespace
from dataclasses import Field, dataclass, make_dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Optional, TypeAlias

import sacrebleu
from fairseq import utils
from fairseq.criterions import FairseqCriterion
from fairseq.dataclass import ChoiceEnum
from fairseq.models import BaseFairseqModel
from fairseq.models.transformer import TransformerModelBase
from fairseq.sequence_generator import SequenceGenerator
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask
from omegaconf import II, DictConfig
from torch import Tensor

from fairseq_ext.data.folder import REFERENCES, TARGET_CHOICES, PreparedFolder
from fairseq_ext.errors import InputError
from fairseq_ext.nat.engines.choice import Engines
from fairseq_ext.nat.generator import StudentGenerator
from fairseq_ext.nat.pair_dataset import PairDataset
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.nat.student_loading import bind_dictionaries
from fairseq_ext.nat.teacher import start_from_teacher
from fairseq_ext.nat.teacher_loading import load_teacher
from fairseq_ext.runtime.decoding import (
    OPTIONS,
    TEACHER_DICT_HELP,
    Decoding,
    check_teacher,
    given_options,
)
from fairseq_ext.training.criterion import flag

logger = logging.getLogger(__name__)

_Targets: Any = ChoiceEnum(list(TARGET_CHOICES))
_Start: Any = ChoiceEnum(["encoder", "all", "none"])
_Generator: TypeAlias = StudentGenerator | SequenceGenerator


def _as_flag(option: Field[Any]) -> tuple[str, Any, Any]:
    choices = option.metadata.get("choices") if option.type is str else None
    kind = ChoiceEnum(list(choices)) if choices else option.type
    return option.name, kind, flag(option.default, option.metadata["help"])


_DecodingConfig: Any = make_dataclass(
    "_DecodingConfig",
    [_as_flag(option) for option in OPTIONS if not option.metadata.get("stock")],
    bases=(TranslationConfig,),
)


@dataclass
class TranslationDistillConfig(_DecodingConfig):
    train_targets: _Targets = flag("auto", "what to train on; auto prefers distilled targets")
    teacher: Optional[str] = flag(None, "a stock Transformer: starts a new student, and ranks NPD")
    teacher_dict: Optional[str] = flag(None, TEACHER_DICT_HELP)
    teacher_init: _Start = flag(
        "encoder", "what a new student takes from the teacher; all adds the decoder"
    )
    seed: int = II("common.seed")


@register_task("translation_distill", dataclass=TranslationDistillConfig)
class TranslationDistillTask(TranslationTask):
    """The teacher lives here, out of reach of the optimizer, `train()` and the checkpoints."""

    supports_fertilities = True

    def __init__(self, cfg: TranslationDistillConfig, folder: PreparedFolder) -> None:
        super().__init__(cfg, folder.source_dictionary, folder.target_dictionary)
        self.folder = folder
        self._needs_fertilities = False
        self._engines: Engines | None = None

    @classmethod
    def setup_task(cls, cfg: TranslationDistillConfig, **kwargs: Any) -> "TranslationDistillTask":
        check_teacher(Decoding(**given_options(cfg)), cfg.teacher)
        for name in ("load_alignments", "truncate_source", "num_batch_buckets"):
            if getattr(cfg, name):
                raise InputError(f"translation_distill does not support --{name.replace('_', '-')}")
        folder = PreparedFolder(
            Path(utils.split_paths(cfg.data)[0]), cfg.source_lang, cfg.target_lang
        )
        cfg.source_lang, cfg.target_lang = folder.source_lang, folder.target_lang
        return cls(cfg, folder)

    @cached_property
    def teacher(self) -> TransformerModelBase | None:
        if not self.cfg.teacher:
            return None
        dictionary = Path(self.cfg.teacher_dict) if self.cfg.teacher_dict else None
        return load_teacher(Path(self.cfg.teacher), self.folder, dictionary)

    def build_model(self, cfg: Namespace, from_checkpoint: bool = False) -> BaseFairseqModel:
        model = super().build_model(cfg, from_checkpoint)
        if isinstance(model, FertilityTransformer):
            bind_dictionaries(cfg, self.folder)
            start = str(self.cfg.teacher_init)
            if start != "none" and not from_checkpoint and self.teacher is not None:
                start_from_teacher(model, self.teacher, decoder=start == "all")
        return model

    def build_criterion(self, *args: Any, **kwargs: Any) -> FairseqCriterion:
        criterion = super().build_criterion(*args, **kwargs)
        self._needs_fertilities = getattr(criterion, "needs_fertilities", False)
        return criterion

    def load_dataset(
        self, split: str, epoch: int = 1, combine: bool = False, **kwargs: Any
    ) -> None:
        # fairseq-generate and fairseq-validate pass `task_cfg`, and always score on references.
        training = split == self.cfg.train_subset and "task_cfg" not in kwargs
        folder, paths = self.folder, utils.split_paths(self.cfg.data)
        if training and len(paths) > 1:
            path = Path(paths[(epoch - 1) % len(paths)])
            folder = PreparedFolder(path, folder.source_lang, folder.target_lang)
        if combine and f"{split}1" in folder.splits():
            raise InputError(
                f"translation_distill does not combine {split} with {split}1; join their text, or "
                "prepare one folder for each and give them as DIR1:DIR2"
            )
        kind = folder.choose_targets(split, str(self.cfg.train_targets)) if training else REFERENCES
        sources = folder.sources(split)
        targets = folder.targets(split, kind) if training or folder.has_references(split) else None
        dataset = PairDataset(
            sources,
            sources.sizes,
            self.src_dict,
            targets,
            None if targets is None else targets.sizes,
            self.tgt_dict,
            left_pad_source=self.cfg.left_pad_source,
            left_pad_target=self.cfg.left_pad_target,
            shuffle=split != "test",
            pad_to_multiple=self.cfg.required_seq_len_multiple,
        )
        logger.info("%s: %d sentences; targets: %s", split, len(sources), kind)
        if self._needs_fertilities:
            dataset.fertilities = folder.fertilities(split, kind)
        if training:
            dataset.leave_out_unusable()
        elif self.cfg.eval_bleu:
            dataset.references = folder.original_references(split)
        self.datasets[split] = dataset

    def build_generator(
        self, models: list[BaseFairseqModel], args: Namespace | DictConfig, **kwargs: Any
    ) -> _Generator:
        if not any(isinstance(model, FertilityTransformer) for model in models):
            if self.cfg.npd_samples:
                raise InputError("--npd-samples needs a nat_fertility model in --path")
            return super().build_generator(models, args, **kwargs)
        if len(models) > 1:
            raise InputError("nat_fertility decodes with one --path; give a teacher in --teacher")
        for name in ("score_reference", "sampling", "lm_path", "no_repeat_ngram_size"):
            if getattr(args, name, None):
                raise InputError(f"a one-pass model does not support --{name.replace('_', '-')}")
        if getattr(args, "print_alignment", None) == "soft":
            raise InputError(
                "a one-pass model has only hard alignments; use --print-alignment hard"
            )
        # A student is not frozen while it trains, and --eval-bleu decodes with it.
        model, frozen = models[0], models[0]._is_generation_fast
        engines = self._engines  # The hub interface asks for a generator at each call.
        if not (engines and engines.student is model and engines.frozen == frozen):
            engines = self._engines = Engines(model, frozen)
        decoding = Decoding(**given_options(args, self.cfg))
        teacher = self.teacher if decoding.npd_samples else None
        return StudentGenerator(engines.search(decoding, teacher))

    def _inference_with_bleu(
        self, generator: _Generator, sample: dict[str, Any], model: BaseFairseqModel
    ) -> sacrebleu.metrics.BLEUScore:
        """BLEU on joined subwords, against the original references where the folder has them."""

        def text(tokens: Tensor, unknown: str) -> str:
            line = self.folder.target_text(tokens.tolist(), self.cfg.eval_bleu_remove_bpe, unknown)
            return self.tokenizer.decode(line) if self.tokenizer else line

        found = self.inference_step(generator, [model], sample)
        outputs = [text(hypotheses[0]["tokens"], "<unk>") for hypotheses in found]
        references = sample.get("references") or [text(t, "UNKNOWN") for t in sample["target"]]
        if self.cfg.eval_bleu_print_samples:
            logger.info("example hypothesis: %s", outputs[0])
            logger.info("example reference: %s", references[0])
        tokenize = "none" if self.cfg.eval_tokenized_bleu else "13a"
        return sacrebleu.corpus_bleu(outputs, [references], tokenize=tokenize)
