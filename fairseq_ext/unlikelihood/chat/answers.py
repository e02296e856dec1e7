"""The rollouts of `--task chat`: the model's own answers to whole prompts, decoded in rounds."""

import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from fairseq import utils
from fairseq.models import BaseFairseqModel
from torch import Tensor

from fairseq_ext.generate.generation import generate_all
from fairseq_ext.generate.loop import Stops
from fairseq_ext.generate.rules import Generated, GenerationConfig, Rule
from fairseq_ext.hf.causal.chat_folder import ChatFolder
from fairseq_ext.hf.causal.model import load_checkpoint
from fairseq_ext.models.protocol import Prompt
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.loops import Tokenizer
from fairseq_ext.ops.selection import among, count
from fairseq_ext.repeats.loops import find_loops
from fairseq_ext.training.criterion import Log, Sample
from fairseq_ext.training.micro_batches import Share
from fairseq_ext.unlikelihood.chat.rehearsal import Rehearsal, repeats_of
from fairseq_ext.unlikelihood.rollout import Rollout, is_drawn

_OPENING = GenerationConfig(top_k=10)
_CHECK_EVERY = 16  # Tokens. Deep in a loop, the model has no good alternative left to learn.
_REHEARSED_NGRAM = 2


@dataclass(frozen=True, kw_only=True)
class AnswerSettings:
    length: int
    sampled_opening: int
    max_tokens: int
    quotations: int
    frames: int
    train_subset: str
    has_adapters: bool


class Answers:
    """A `RolloutSource`."""

    def __init__(self, folder: ChatFolder, settings: AnswerSettings) -> None:
        self._folder = folder
        self._settings = settings
        self.ends = folder.template.ends
        self.tokenizer: Tokenizer | None = folder.template
        self._round: tuple[int, ...] | None = None
        self._answers: dict[int, Generated] = {}

    def is_sequence_level(self, model: BaseFairseqModel, sample: Sample, rate: float) -> bool:
        """Without given answers, the model's own are all there is to learn from or to score."""
        if not model.training:
            return not sample["split_has_answers"]
        if sample.get("is_dummy") or not rate:
            return False
        return not sample["ntokens"] or is_drawn(rate)

    def roll_out(
        self, model: BaseFairseqModel, sample: Sample, per_row: int | None, rule: Rule
    ) -> Rollout:
        """A training batch takes its answers from its round's, which the first one decodes."""
        prompts = sample["prompts"]
        reused = None
        if model.training and (whole := sample.get("round")):
            if (key := (whole["epoch"], *whole["ids"])) != self._round:
                answers = self._generate(model, whole["prompts"], rule)
                self._round = key
                self._answers = dict(zip(whole["ids"], answers, strict=True))
            reused = key, tuple(sample["id"].tolist())
            answers = [self._answers[i] for i in reused[1]]
        else:
            answers = self._generate(model, [x[x != NO_TOKEN].tolist() for x in prompts], rule)
        found = Generated.stack(answers, NO_TOKEN)
        # An answer's last token predicts nothing.
        given = found.tokens[:, :-1].masked_fill(found.tokens[:, 1:] == NO_TOKEN, NO_TOKEN)
        return Rollout(prompts, found, {"src_tokens": torch.cat([prompts, given], 1)}, True, reused)

    def _generate(
        self, model: BaseFairseqModel, prompts: list[list[int]], rule: Rule
    ) -> list[Generated]:
        settings = self._settings
        uniforms = None
        stops = Stops(settings.length, self.ends, self._is_stuck if model.training else None)
        if model.training and settings.sampled_opening:
            rule = _OPENING
            uniforms = torch.rand(len(prompts), stops.length)
            uniforms[:, settings.sampled_opening :] = 0  # That draws the best token.
        given = list(map(Prompt, prompts))
        return generate_all(model.decoder, given, rule, stops, settings.max_tokens, uniforms)

    def _is_stuck(self, answers: Tensor) -> Tensor:
        """[rows, time] -> [rows]. Long answers are read less often, which keeps the time linear."""
        if answers.size(1) % max(_CHECK_EVERY, 2 ** answers.size(1).bit_length() // 32):
            return answers.new_zeros(len(answers), dtype=torch.bool)
        return answers.new_tensor(self._loops(answers, cycles_only=True), dtype=torch.bool)

    def _loops(self, answers: Tensor, cycles_only: bool = False) -> list[bool]:
        rows = ([token for token in row if token != NO_TOKEN] for row in answers.tolist())
        return [any(find_loops(self._folder.template.text(row), cycles_only)) for row in rows]

    def log(self, rollout: Rollout | None) -> Log:
        if rollout is None:
            return {"answers": 0, "answer_loops": 0, "answer_ends": 0}
        return {
            "answers": len(rollout.tokens),
            "answer_loops": sum(self._loops(rollout.tokens)),
            "answer_ends": count(among(rollout.tokens, self.ends).any(dim=1)),
        }

    @cached_property
    def rehearsal(self) -> Rehearsal:
        conversations = self._folder.conversations(self._settings.train_subset)
        return Rehearsal(conversations, self._folder.template)

    def rehearsals(self, model: BaseFairseqModel, sample: Sample) -> dict[str, Sample | None]:
        found: dict[str, Sample | None] = {"quote": None, "frame": None}
        if not model.training:
            return found
        # A batch that is cut into micro-batches deals its rehearsals out among them.
        share = Share.of(sample)
        generator = random.Random(f"{torch.initial_seed()} {share.ids}")
        drawn = {
            "quote": self.rehearsal.quotations(self._settings.quotations, generator),
            "frame": self.rehearsal.frames(self._settings.frames, generator),
        }
        for name, of_the_batch in drawn.items():
            examples = of_the_batch[share.number :: share.total]
            if examples and (rows := repeats_of(examples, _REHEARSED_NGRAM))["ntokens"]:
                found[name] = utils.apply_to_sample(lambda x: x.to(sample["id"].device), rows)
        return found

    def load_reference(self, given: str | None, start: str | None) -> BaseFairseqModel | None:
        if self._settings.has_adapters and not given:
            return None
        return load_checkpoint(Path(given or start or self._folder.path / "model.pt"), self._folder)
