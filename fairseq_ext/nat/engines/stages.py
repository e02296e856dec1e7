"""The stages that a search asks for, as functions of tensors and numbers.

Every engine runs these: PyTorch calls them, CUDA graphs capture them, and ONNX graphs are traced
from them. In a trace the numbers are tensors too, so that they stay inputs. `tokens` is always
[sentences, source], padded on the right. `runtime.engine.OUTPUTS` names the results.
"""

from functools import partialmethod

import torch
from fairseq.models.transformer import TransformerModelBase
from torch import Tensor

from fairseq_ext.nat.student.decoder import Also
from fairseq_ext.nat.student.encoder import Encoded
from fairseq_ext.nat.student.kernels import PLAIN, Kernels
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.nat.teacher import DirectTeacher, read_outputs, read_sources, teacher_log_probs
from fairseq_ext.ops.fertility import RULES, make_decodable, sample_fertilities, word_probabilities
from fairseq_ext.runtime.engine import PAD, Traits


class StudentStages:
    def __init__(self, model: FertilityTransformer, kernels: Kernels = PLAIN) -> None:
        self.model, self._kernels = model, kernels
        self.traits = Traits(
            model.encoder.max_positions(),
            model.decoder.max_positions(),
            model.decoder.variant.spare_copies,
            tuple(RULES),
            model.decoder.variant.blank,
        )

    def encode(self, tokens: Tensor, rule: int | Tensor, spare: float, limit: int) -> list[Tensor]:
        """States and embeddings [sentences, source, width], the probabilities of the fertilities
        [sentences, source, classes], and the rule's copies [sentences, source]."""
        encoded, logits = self.model.encode(tokens, self._kernels)
        probabilities = word_probabilities(logits, encoded.real.sum(dim=1))
        rules = list(RULES.values())
        if isinstance(rule, Tensor):  # A graph has no branches, so it computes them all.
            fertilities = torch.stack([choose(probabilities) for choose in rules])[rule]
        else:
            fertilities = rules[rule](probabilities)
        (copies,) = self.fit(tokens, probabilities, fertilities[:, None], spare, limit)
        return [encoded.states, encoded.embeddings, probabilities, copies[:, 0]]

    def draw(self, probabilities: Tensor, uniforms: Tensor, temperature: float) -> list[Tensor]:
        """From uniform draws to fertilities, both [sentences, candidates, source]."""
        return [sample_fertilities((probabilities.log() / temperature).softmax(dim=2), uniforms)]

    def fit(
        self, tokens: Tensor, probabilities: Tensor, fertilities: Tensor, spare: float, limit: int
    ) -> list[Tensor]:
        """From fertilities to copies, both [sentences, candidates, source]."""
        real = tokens != PAD
        fertilities = make_decodable(fertilities, probabilities[..., 0], real.sum(dim=1), limit)
        return [self.model.decoder.copies(fertilities, tokens[:, None], limit, spare)]

    def decode(
        self,
        tokens: Tensor,
        states: Tensor,
        embeddings: Tensor,
        rows: Tensor | None,
        copies: Tensor,
        width: int,
        unkpen: float,
        *,
        also: Also = None,
    ) -> list[Tensor]:
        """Outputs [batch, width], for sentences `rows` [batch] and [batch, source] copies."""
        encoded = Encoded(states, embeddings, tokens != PAD)
        return self.model.decode(encoded, copies, width, rows, unkpen, self._kernels, also)

    decode_scored = partialmethod(decode, also="scores")
    decode_logits = partialmethod(decode, also="logits")


class TeacherStages:
    def __init__(self, model: TransformerModelBase, direct: DirectTeacher | None = None) -> None:
        self.model, self._reader = model, direct or model
        self.traits = Traits(model.encoder.max_positions(), model.max_decoder_positions())

    def read(self, tokens: Tensor) -> list[Tensor]:
        """The memory: [sentences, source, width]."""
        return [read_sources(self._reader, tokens)]

    def rank(self, tokens: Tensor, memory: Tensor, rows: Tensor, outputs: Tensor) -> list[Tensor]:
        """The log-probabilities of [batch, target] outputs, for sentences `rows` [batch]."""
        features = read_outputs(self._reader, tokens[rows], memory[rows], outputs)
        scores = teacher_log_probs(self.model, features).gather(2, outputs[..., None])
        return [scores[..., 0].float()]


Stages = StudentStages | TeacherStages
