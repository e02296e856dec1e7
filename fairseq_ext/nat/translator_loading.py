"""What `Translator` needs of a student's checkpoint."""

from pathlib import Path

import torch

from fairseq_ext.nat.engines.choice import Engines
from fairseq_ext.nat.openmp import prepare_for_forks
from fairseq_ext.nat.student_loading import load_student, read_student, student_vocabularies
from fairseq_ext.nat.teacher_loading import load_teacher
from fairseq_ext.runtime.decoding import Decoding, check_teacher
from fairseq_ext.runtime.search import Search
from fairseq_ext.runtime.tokenizer import Tokenizer
from fairseq_ext.runtime.tokenizer_config import TokenizerConfig


def load_search(
    folder: Path,
    path: Path,
    teacher: Path | None,
    teacher_dict: Path | None,
    device: str | torch.device,
    dtype: torch.dtype | None,
    decoding: Decoding,
    tokenizer_config: TokenizerConfig,
) -> tuple[Tokenizer, Search]:
    check_teacher(decoding, teacher)
    prepare_for_forks()
    checkpoint = read_student(path)
    words = student_vocabularies(checkpoint, folder)
    tokenizer = words.tokenizer(tokenizer_config)
    student = load_student(checkpoint, words).to(device, dtype or torch.float32)
    ranker = None
    if teacher and decoding.needs_teacher:
        ranker = load_teacher(teacher, words, teacher_dict)
    return tokenizer, Engines(student).search(decoding, ranker)
