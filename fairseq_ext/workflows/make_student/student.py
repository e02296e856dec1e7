"""The flags with which `make-student` trains, and trying the user's own before the long stages."""

from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from fairseq.data import Dictionary

from fairseq_ext.data.folder import DISTILLED, PreparedFolder
from fairseq_ext.data.vocabularies import Vocabularies
from fairseq_ext.nat.teacher.model import Teacher
from fairseq_ext.nat.training.sizing import Schedule, peak_rate, student_flags
from fairseq_ext.workflows.commands import Commands
from fairseq_ext.workflows.make_student.hardware import CPU, Hardware
from fairseq_ext.workflows.stages import Recipe
from fairseq_ext.workflows.training_flags import TrainingFlags

_TRAINING = (
    "--task translation_distill --criterion nat_fertility_loss --nat-glancing 0.5 "
    "--label-smoothing 0.1 --optimizer adam --adam-betas (0.9,0.98) --weight-decay 0.01 "
    "--clip-norm 1 --lr-scheduler polynomial_decay --eval-bleu --no-epoch-checkpoints "
    "--save-interval-updates 500 --keep-interval-updates 1 --save-interval 1000000 "
    "--validate-interval 1000000 --skip-invalid-size-inputs-valid-test"
)
_WARMUP_SHARE = 0.04
_ASSUMED_TOKENS = 1_000_000
"""The size of the distilled text, for trying flags before there is any."""


class Student(NamedTuple):
    """A student's shape and start, and its peak learning rate."""

    flags: list[Any]
    rate: float

    @classmethod
    def of(cls, teacher: Teacher, teacher_flags: list[Any]) -> "Student":
        """Size a student that starts from this teacher, which the `teacher_flags` name."""
        flags = [*student_flags(teacher), *teacher_flags, "--teacher-init", "all"]
        return cls(flags, peak_rate(teacher))

    def own_flags(self, args: Namespace, hardware: Hardware, tokens: int) -> list[Any]:
        """List the flags of `fairseq-train` for so many target tokens, without `--train-flags`."""
        schedule = Schedule.of(tokens, hardware.gpus, args.max_update)
        flags = [*self.flags, *_TRAINING.split(), "--lr", f"{self.rate:.2g}"]
        flags += ["--dropout", schedule.dropout, "--max-tokens", schedule.max_tokens]
        flags += ["--warmup-updates", int(_WARMUP_SHARE * schedule.updates)]
        flags += ["--total-num-update", schedule.updates, "--max-update", schedule.updates]
        flags += hardware.flags
        if not hardware.gpus:
            flags += ["--fast-cpu", "--num-workers", 0]
        return [*flags, "--distributed-world-size", max(hardware.gpus, 1)]

    def training_flags(
        self, args: Namespace, hardware: Hardware, tokens: int = _ASSUMED_TOKENS
    ) -> TrainingFlags:
        own = self.own_flags(args, hardware, tokens)
        if hardware.gpus > 1:  # It lets one card cut up a batch that does not fit.
            own += ["--ddp-backend", "legacy_ddp"]
        return TrainingFlags(own, args.train_flags)

    def rehearse(self, args: Namespace, hardware: Hardware, words: Vocabularies | None) -> None:
        """Build the student on the teacher's dictionaries, or without those on empty ones."""
        if words:
            languages = words.source_lang, words.target_lang
            dictionaries = words.source_dictionary, words.target_dictionary
        else:
            languages = "src", "tgt"
            dictionaries = Dictionary(), Dictionary()
        with TemporaryDirectory() as folder:
            for lang, dictionary in zip(languages, dictionaries, strict=True):
                dictionary.save(f"{folder}/dict.{lang}.txt")
            source, target = languages
            Path(folder, f"train.{source}-{target}.{source}.idx").touch()  # It names the direction.
            self.training_flags(args, hardware).rehearse(Path(folder), load_text=False)

    def train(self, commands: Commands, data: Path, args: Namespace, hardware: Hardware) -> None:
        """A finished student stands on any hardware, so its recipe has the flags for a CPU."""
        # fairseq unmaps `sizes` once the rows are let go, so they need a name.
        targets = PreparedFolder(data).targets("train", DISTILLED)
        tokens = int(targets.sizes.sum())
        recipe = Recipe([self.training_flags(args, CPU, tokens).essentials()], ["align"])
        in_half_precision = hardware._replace(precision="fp16")
        stored = [*self.own_flags(args, in_half_precision, tokens), *args.train_flags]
        flags = self.training_flags(args, hardware, tokens)
        commands.train(data, flags, recipe, Recipe(stored, ["align"]))


FROM_NOTHING = Student(["--arch", "nat_fertility_fast"], peak_rate(None))
"""The student of a teacher that teaches by its text alone."""
