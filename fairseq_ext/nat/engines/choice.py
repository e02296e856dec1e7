"""The engine that the decoding options call for."""

import torch

from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.nat.engines.captured import CapturedSearch, Captures
from fairseq_ext.nat.engines.eager import EagerEngine
from fairseq_ext.nat.engines.stages import StudentStages, TeacherStages
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.nat.teacher.model import Teacher
from fairseq_ext.ops.products import has_bfloat16, suits_onednn
from fairseq_ext.runtime.onnx.graphs import GraphEngine
from fairseq_ext.runtime.search.decoding import Decoding, check_guide, warn_of_numbers
from fairseq_ext.runtime.search.engine import Engine, Sharing
from fairseq_ext.runtime.search.search import Search
from fairseq_ext.transformer.frozen import PackedKernels
from fairseq_ext.transformer.kernels import PLAIN


class Engines:
    """Builds searches with one student, which share what their engines have prepared.

    A student that is not `frozen` is still in training, and runs on its plain, current weights.
    """

    def __init__(self, student: FertilityTransformer, frozen: bool = True) -> None:
        self.student = student
        self.frozen = frozen
        self._engines: dict[tuple[object, ...], Engine] = {}
        self._captures: dict[Teacher | None, Captures] = {}
        self._warned = not frozen

    def search(self, decoding: Decoding, teacher: Teacher | None = None) -> Search:
        weight = next(self.student.parameters())
        key = decoding.nat_onnx, decoding.nat_bf16, weight.device, weight.dtype
        if key not in self._engines:
            self._engines[key] = self._build(decoding, weight)
        has_ngrams = self.student.decoder.is_guided or not self.frozen  # Training counts them.
        check_guide(decoding, self._engines[key].traits, has_ngrams)
        self._warned = self._warned or warn_of_numbers(decoding, self._engines[key].traits)
        ranker = None if teacher is None else EagerEngine(TeacherStages(teacher), self.student)
        if not (self.frozen and weight.is_cuda) or decoding.plain_gpu:
            return Search(decoding, self._engines[key], ranker)
        teacher = teacher if decoding.npd_samples else None
        captures = self._captures.setdefault(teacher, Captures(self.student, teacher))
        return CapturedSearch(decoding, self._engines[key], ranker, captures)

    def _build(self, decoding: Decoding, weight: torch.Tensor) -> Engine:
        if not (self.frozen and decoding.nat_onnx):
            packs = self.frozen and suits_onednn(weight)
            dtype = torch.bfloat16 if decoding.nat_bf16 and has_bfloat16() else torch.float32
            kernels = PackedKernels(dtype) if packs else PLAIN
            return EagerEngine(StudentStages(self.student, kernels))
        if not weight.is_cpu or weight.dtype != torch.float32:
            raise InputError("--nat-onnx decodes on a CPU; add --cpu, and leave out --fp16")
        stages = StudentStages(self.student)
        trace = require("fairseq_ext.nat.engines.tracing").trace
        return GraphEngine(
            stages.traits,
            lambda stage: trace(stages, stage, decoding.nat_onnx).SerializeToString(),
            torch.get_num_threads(),
            Sharing.SAME_SHAPE if decoding.nat_onnx == "int8" else Sharing.ANY,
            stages.guide,
        )
