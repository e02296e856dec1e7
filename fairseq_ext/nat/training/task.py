"""`translation_distill`: translation with distilled targets, fertilities and a teacher."""

import logging
from argparse import Namespace
from dataclasses import Field, dataclass, make_dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Optional, TypeAlias

import sacrebleu
from fairseq import utils
from fairseq.criterions import CRITERION_REGISTRY
from fairseq.dataclass import ChoiceEnum
from fairseq.models import BaseFairseqModel
from fairseq.models.transformer import TransformerModel
from fairseq.sequence_generator import SequenceGenerator
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask
from omegaconf import II, DictConfig
from torch import Tensor

from fairseq_ext.bleu import TOKENIZER_HELP, TOKENIZERS
from fairseq_ext.data.dictionaries import check_shared_dictionaries
from fairseq_ext.data.folder import AGREEMENT, DISTILLED, TARGET_CHOICES, PreparedFolder
from fairseq_ext.data.storage import joined_rows
from fairseq_ext.errors import InputError
from fairseq_ext.flags import flag, flag_of, given_flags
from fairseq_ext.nat.engines.choice import Engines
from fairseq_ext.nat.engines.generator import StudentGenerator
from fairseq_ext.nat.engines.stock_flags import check_stock_flags
from fairseq_ext.nat.student.loading import bind_dictionaries, load_student, read_student
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.nat.teacher.loading import load_teacher
from fairseq_ext.nat.teacher.model import Teacher
from fairseq_ext.nat.training.dataset import load_pairs
from fairseq_ext.nat.training.fertility_criterion import FertilityCriterion
from fairseq_ext.nat.training.length import fit_length
from fairseq_ext.nat.training.statistics import count_text
from fairseq_ext.nat.training.validation import ValidationBleu
from fairseq_ext.nat.training.warm_start import start_from_student, start_from_teacher
from fairseq_ext.runtime.search.decoding import OPTIONS, TEACHER_DICT_HELP, Decoding, check_teacher
from fairseq_ext.tokenization.tokenizer import describe_unknown

logger = logging.getLogger(__name__)

_Targets: Any = ChoiceEnum(list(TARGET_CHOICES))
_Tokenizer: Any = ChoiceEnum(list(TOKENIZERS))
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
    teacher: Optional[str] = flag(None, "a stock Transformer: starts a student, ranks and verifies")
    teacher_dict: Optional[str] = flag(None, TEACHER_DICT_HELP)
    teacher_init: _Start = flag(
        "encoder", "what a new student takes from the teacher; all adds the decoder"
    )
    student_init: Optional[str] = flag(
        None, "a trained student, perhaps a larger one, to start from in place of the teacher"
    )
    eval_bleu_tokenizer: _Tokenizer = flag("auto", TOKENIZER_HELP)
    seed: int = II("common.seed")
    criterion_name: str = II("criterion._name")

    @classmethod
    def from_namespace(cls, args: Namespace) -> "TranslationDistillConfig":
        return replace(super().from_namespace(args), criterion_name=getattr(args, "criterion", ""))


@register_task("translation_distill", dataclass=TranslationDistillConfig)
class TranslationDistillTask(TranslationTask):
    """The teacher lives here, out of reach of the optimizer, `train()` and the checkpoints."""

    supports_fertilities = True

    def __init__(self, cfg: TranslationDistillConfig, folder: PreparedFolder) -> None:
        super().__init__(cfg, folder.source_dictionary, folder.target_dictionary)
        self.folder = folder
        self._engines: Engines | None = None
        self._idle_flags: set[str] = set()
        self._student: FertilityTransformer | None = None  # The one in training.
        self._fitted = True

    @classmethod
    def setup_task(cls, cfg: TranslationDistillConfig, **kwargs: Any) -> "TranslationDistillTask":
        check_teacher(Decoding(**given_flags(Decoding, cfg)), cfg.teacher)
        for name in ("load_alignments", "truncate_source", "num_batch_buckets"):
            if getattr(cfg, name):
                raise InputError(f"translation_distill does not support {flag_of(name)}")
        folder = PreparedFolder(
            Path(utils.split_paths(cfg.data)[0]), cfg.source_lang, cfg.target_lang
        )
        cfg.source_lang = folder.source_lang
        cfg.target_lang = folder.target_lang
        return cls(cfg, folder)

    @cached_property
    def teacher(self) -> Teacher | None:
        if not self.cfg.teacher:
            return None
        dictionary = Path(self.cfg.teacher_dict) if self.cfg.teacher_dict else None
        return load_teacher(Path(self.cfg.teacher), self.folder, dictionary)

    def build_model(self, cfg: Namespace, from_checkpoint: bool = False) -> BaseFairseqModel:
        model = super().build_model(cfg, from_checkpoint)
        if self.cfg.eval_bleu:
            self._bleu = ValidationBleu(self.cfg, self.folder, self.tokenizer)
        if isinstance(model, FertilityTransformer):
            bind_dictionaries(cfg, self.folder)
        if not from_checkpoint:
            self._start(model)
        return model

    def _start(self, model: BaseFairseqModel) -> None:
        """A stock Transformer can be a student too. It takes the teacher's weights on request."""
        start = str(self.cfg.teacher_init)
        is_ours = isinstance(model, FertilityTransformer)
        if self.cfg.student_init:
            if not is_ours:
                raise InputError("--student-init needs a nat_fertility --arch")
            larger = load_student(read_student(Path(self.cfg.student_init)), self.folder)
            start_from_student(model, larger)
            return
        if start == "none" or not (is_ours or (start == "all" and type(model) is TransformerModel)):
            return
        if self.teacher is not None:
            start_from_teacher(model, self.teacher, decoder=start == "all")
        elif start == "all":
            logger.warning("--teacher-init all does nothing without a --teacher")

    def begin_epoch(self, epoch: int, model: BaseFairseqModel) -> None:
        self._student = model if isinstance(model, FertilityTransformer) else None
        if self._student:
            count_text(self._student, self.dataset(self.cfg.train_subset))

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self._fitted = False

    def begin_valid_epoch(self, epoch: int, model: BaseFairseqModel) -> None:
        self.before_saving()

    def before_saving(self) -> None:
        """`compat.before_saving` calls this."""
        if self._student and not self._fitted:
            fit_length(self._student, self.dataset(self.cfg.train_subset))
        self._fitted = True

    @property
    def _needs_fertilities(self) -> bool:
        criterion = CRITERION_REGISTRY.get(self.cfg.criterion_name, object)
        return issubclass(criterion, FertilityCriterion)

    @cached_property
    def _training_folders(self) -> list[PreparedFolder]:
        """Those of DIR1:DIR2, one an epoch. A fault in a later one shows before the first epoch."""
        languages = (self.folder.source_lang, self.folder.target_lang)
        split = self.cfg.train_subset
        check_shared_dictionaries(self.cfg.data)
        later = [PreparedFolder(Path(p), *languages) for p in utils.split_paths(self.cfg.data)[1:]]
        for folder in later if self._needs_fertilities else ():
            kind = folder.choose_targets(split, str(self.cfg.train_targets))
            for part in folder.with_extra(split, kind):
                folder.fertilities(part, kind)
        return [self.folder, *later]

    def load_dataset(
        self, split: str, epoch: int | None = None, combine: bool = False, **kwargs: Any
    ) -> None:
        # fairseq-generate and fairseq-validate pass `task_cfg`, and always score on references.
        training = split == self.cfg.train_subset and "task_cfg" not in kwargs
        folder = self.folder
        if training:
            finished_epochs = epoch - 1 if epoch else 0
            folder = self._training_folders[finished_epochs % len(self._training_folders)]
        if combine and f"{split}1" in folder.splits():
            raise InputError(
                f"translation_distill does not combine {split} with {split}1; join their text, or "
                "prepare one folder for each and give them as DIR1:DIR2"
            )
        kind = folder.scored_against(split)
        if training:
            kind = folder.choose_targets(split, str(self.cfg.train_targets))
        elif kind == DISTILLED:
            logger.info("%s %s", split, AGREEMENT)
        parts = folder.with_extra(split, kind)
        dataset = load_pairs(
            folder,
            split,
            kind,
            training,
            left_pad_source=self.cfg.left_pad_source,
            left_pad_target=self.cfg.left_pad_target,
            shuffle=split != "test",
            pad_to_multiple=self.cfg.required_seq_len_multiple,
        )
        logger.info("%s: %d sentences; targets: %s", " and ".join(parts), len(dataset), kind)
        if self._needs_fertilities:
            dataset.fertilities = joined_rows(folder.fertilities(part, kind) for part in parts)
        if training:
            dataset.leave_out_unusable()
        elif self.cfg.eval_bleu:
            dataset.references = folder.original_references(split)
        # Only fairseq-generate gives no epoch, and it must translate every line.
        if not training and kind == DISTILLED and epoch is not None:
            dataset.keep_only(folder.scored_lines(split))
        self.datasets[split] = dataset

    def build_dataset_for_inference(
        self, src_tokens: list[Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        if unknown := sum(int((row == self.src_dict.unk()).sum()) for row in src_tokens):
            total = sum(len(row) - 1 for row in src_tokens)
            logger.warning(describe_unknown(unknown, total, "this input"))
        return super().build_dataset_for_inference(src_tokens, *args, **kwargs)

    def build_generator(
        self, models: list[BaseFairseqModel], args: Namespace | DictConfig, **kwargs: Any
    ) -> _Generator:
        if getattr(args, "replace_unk", None) is not None:  # fairseq misreads its own alignments.
            raise InputError(
                "translation_distill does not support --replace-unk; --unkpen keeps <unk> out"
            )
        decoding = Decoding(**given_flags(Decoding, args, self.cfg))
        if not any(isinstance(model, FertilityTransformer) for model in models):
            if given := decoding.needs_teacher or (decoding.ngram_weight and "--ngram-weight"):
                raise InputError(f"{given} needs a nat_fertility model in --path")
            return super().build_generator(models, args, **kwargs)
        if len(models) > 1:
            raise InputError("nat_fertility decodes with one --path; give a teacher in --teacher")
        check_stock_flags(args, self._idle_flags)
        # A student is not frozen while it trains, and --eval-bleu decodes with it.
        model = models[0]
        frozen = models[0]._is_generation_fast
        engines = self._engines  # The hub interface asks for a generator at each call.
        if not (engines and engines.student is model and engines.frozen == frozen):
            engines = self._engines = Engines(model, frozen)
        teacher = self.teacher if decoding.needs_teacher else None
        return StudentGenerator(engines.search(decoding, teacher), self.src_dict)

    def _inference_with_bleu(
        self, generator: _Generator, sample: dict[str, Any], model: BaseFairseqModel
    ) -> sacrebleu.metrics.BLEUScore:
        found = self.inference_step(generator, [model], sample)
        return self._bleu([hypotheses[0]["tokens"] for hypotheses in found], sample)
