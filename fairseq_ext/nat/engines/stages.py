"""The stages that a search asks for, as functions of tensors and numbers.

Every engine runs these: PyTorch calls them, CUDA graphs capture them, and ONNX graphs are traced
from them. In a trace the numbers are tensors too, so that they stay inputs. `tokens` is always
[sentences, source], padded on the right. `runtime.engine.OUTPUTS` names the results.
"""

from functools import partialmethod
from typing import Any

import torch
from torch import Tensor

from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.models.fairseq import DirectModel, FairseqModel
from fairseq_ext.nat.student.decoder import Choices
from fairseq_ext.nat.student.encoder import Encoded
from fairseq_ext.nat.student.model import FertilityTransformer
from fairseq_ext.nat.teacher.model import Teacher, log_probs, previous_tokens
from fairseq_ext.ops.fertility import RULES, make_decodable, sample_fertilities, word_probabilities
from fairseq_ext.ops.topk import blocked_top
from fairseq_ext.runtime.search.engine import OUTPUTS, Traits
from fairseq_ext.runtime.search.guidance import Guide
from fairseq_ext.tokenization.special_ids import EOS, PAD, UNK
from fairseq_ext.transformer.attention import KVCache
from fairseq_ext.transformer.direct import DirectDecoder, Memory
from fairseq_ext.transformer.kernels import PLAIN, Kernels


class StudentStages:
    def __init__(self, model: FertilityTransformer, kernels: Kernels = PLAIN) -> None:
        self.model = model
        self._kernels = kernels
        self.traits = Traits(
            model.encoder.max_positions(),
            model.decoder.max_positions(),
            model.decoder.variant.spare_copies,
            tuple(RULES),
            model.decoder.variant.blank,
        )

    @property
    def guide(self) -> Guide | None:
        ngrams = self.model.decoder.ngrams
        return None if ngrams is None else ngrams.guide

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

    def decode_all(
        self,
        tokens: Tensor,
        states: Tensor,
        embeddings: Tensor,
        rows: Tensor | None,
        copies: Tensor,
        width: int,
        unkpen: float,
    ) -> Choices:
        """For sentences `rows` [batch] and [batch, source] copies."""
        encoded = Encoded(states, embeddings, tokens != PAD, tokens)
        return self.model.decode(encoded, copies, width, rows, unkpen, self._kernels)

    def _part(self, stage: str, *given: Any, **named: Any) -> list[Tensor]:
        found = self.decode_all(*given, **named)
        found = found.normalized() if stage == "decode_scored" else found
        return [getattr(found, name) for name in OUTPUTS[stage]]

    decode = partialmethod(_part, "decode")
    decode_logits = partialmethod(_part, "decode_logits")
    decode_top = partialmethod(_part, "decode_top")
    decode_scored = partialmethod(_part, "decode_scored")


class TeacherStages:
    """Without `kernels`, or if it is no plain Transformer, the teacher runs its stock `forward`."""

    guide = None

    def __init__(self, model: Teacher, kernels: Kernels | None = PLAIN) -> None:
        self.model = model
        self.traits = Traits(*model.max_positions())
        self._teacher = FairseqModel(model)
        if kernels and DirectDecoder.suits(model.decoder):
            self._teacher = DirectModel(model, kernels, self.traits.target_limit)

    @without_cudnn_attention()
    def read(self, tokens: Tensor) -> list[Tensor]:
        """The memory: [sentences, source, any]."""
        return [self._teacher.read(tokens).states]

    def rank(
        self, tokens: Tensor, memory: Tensor, rows: Tensor, outputs: Tensor, **_: object
    ) -> list[Tensor]:
        """The log-probabilities of [batch, target] outputs, for sentences `rows` [batch].

        It is `verify` at all places, with no past, and ignores those further inputs.
        """
        places = torch.ones_like(outputs).cumsum(dim=1) - 1
        return [self._score(tokens, memory, rows, outputs, places, None)[0]]

    def verify(
        self,
        tokens: Tensor,
        memory: Tensor,
        rows: Tensor,
        outputs: Tensor,
        places: Tensor,
        past: Tensor,
        unkpen: float,
    ) -> list[Tensor]:
        """At [batch, new] places of the outputs: their log-probabilities, the tokens that greedy
        search would take there and theirs, and `present` [batch, new, any].

        That is what a `KVCache` is to keep of those places, and `past` what it has kept so far.
        Where the teacher has overflowed, its token is padding.
        """
        scores, every, present = self._score(tokens, memory, rows, outputs, places, past)
        size = self.model.decoder.embed_tokens.num_embeddings
        symbols = torch.arange(size, device=places.device)
        bias = torch.where((symbols == PAD) | (symbols == EOS), -torch.inf, 0.0)
        bias = bias.masked_fill(symbols == UNK, -unkpen)
        found = blocked_top(every.flatten(0, 1), 1, size, bias, UNK + 1)
        best_scores, best = (x.view_as(places) for x in found)
        end = every[..., EOS]
        ends = (end >= best_scores) & (places > 0)
        best = best.masked_fill(ends, EOS)
        best_scores = end.where(ends, best_scores)
        best = best.where(best_scores.abs() < torch.inf, PAD)
        return [scores, best, best_scores, torch.cat(present, dim=2)]

    @without_cudnn_attention()
    def _score(
        self,
        tokens: Tensor,
        memory: Tensor,
        rows: Tensor,
        outputs: Tensor,
        places: Tensor,
        past: Tensor | None,
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        teacher = self._teacher
        read = Memory(memory, teacher.real(tokens)).select(rows)
        if isinstance(teacher, DirectModel):
            cache = KVCache(places, [] if past is None else teacher.layers.split(past))
            previous = torch.cat([torch.full_like(outputs[:, :1], EOS), outputs], dim=1)
            features = teacher.features(previous.gather(1, places), read, cache)
            present = cache.present
        else:  # It reads the whole output each time, so `present` is only a filler.
            limit = self.traits.target_limit
            own = torch.arange(rows.size(0), device=rows.device)
            features = teacher.features(previous_tokens(outputs[:, :limit]), read)
            features = features[own[:, None], places.clamp(max=limit - 1)]
            present = [read.states[own[:, None], 0 * places]]
        every = log_probs(teacher, features)
        return every.gather(2, outputs.gather(1, places)[..., None])[..., 0], every, present


Stages = StudentStages | TeacherStages
