"""What `Translator` needs of a student's checkpoint."""

from pathlib import Path

import torch

from fairseq_ext.nat.engines.choice import Engines
from fairseq_ext.nat.engines.openmp import prepare_for_forks
from fairseq_ext.nat.student.loading import load_student, read_student, student_vocabularies
from fairseq_ext.nat.teacher.loading import load_teacher
from fairseq_ext.runtime.search.decoding import Decoding, check_teacher
from fairseq_ext.runtime.search.search import Search
from fairseq_ext.tokenization.config import TokenizerConfig
from fairseq_ext.tokenization.tokenizer import Tokenizer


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
