"""Train fairseq's nonautoregressive_transformer as a fair rival: peer.py TEACHER DATA FLAG...

DATA comes from `fairseq-ext export-data`. The model gets what else our student gets: the teacher's
encoder and decoder to start from, and the arithmetic of --fast-cpu. The flags are fairseq-train's.

The model copies a source from its first column on, so it would copy the task's padding on the left.
Here sources are padded on the right. Decode with --batch-size 1, which needs no padding.
"""

import sys
from pathlib import Path
from typing import Any

from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.nat.teacher.loading import load_teacher
from fairseq_ext.nat.training.warm_start import start_from_teacher
from fairseq_ext.training.fast_cpu import fast_cpu

# isort: split
from fairseq.tasks import TASK_REGISTRY
from fairseq.tasks.translation_lev import TranslationLevenshteinTask
from fairseq_cli.train import cli_main

teacher = Path(sys.argv.pop(1))
folder = PreparedFolder(Path(sys.argv[1]))
if folder.distilled_origin("train"):
    sys.exit(f"the peer would learn the references of {folder.path}; run `fairseq-ext export-data`")


class PeerTask(TranslationLevenshteinTask):
    """fairseq's task, with padding on the right, the teacher's weights and --fast-cpu."""

    def load_dataset(self, split: str, *args: Any, **kwargs: Any) -> None:
        super().load_dataset(split, *args, **kwargs)
        self.datasets[split].left_pad_source = False

    def build_model(self, *args: Any, **kwargs: Any) -> Any:
        model = super().build_model(*args, **kwargs)
        start_from_teacher(model, load_teacher(teacher, folder), decoder=True)
        return model

    def train_step(self, sample: Any, model: Any, criterion: Any, *args: Any, **kwargs: Any) -> Any:
        def fast_criterion(model: Any, sample: Any) -> Any:
            with fast_cpu(model, enabled=True):
                return criterion(model, sample)

        return super().train_step(sample, model, fast_criterion, *args, **kwargs)


TASK_REGISTRY["translation_lev"] = PeerTask
sys.argv += ["--task", "translation_lev", "--criterion", "nat_loss"]
sys.argv += ["--arch", "nonautoregressive_transformer"]
sys.argv += ["--noise", "full_mask", "--src-embedding-copy", "--pred-length-offset"]
cli_main()
