"""The rollouts of `--task chat`: the model's own answers to whole prompts, decoded in rounds."""

import math
import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from fairseq import utils
from fairseq.models import BaseFairseqModel
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fairseq_ext.generate.generation import generate_all
from fairseq_ext.generate.loop import Stops
from fairseq_ext.generate.rules import GREEDY, Generated, Rule
from fairseq_ext.hf.causal.chat_folder import ChatFolder
from fairseq_ext.hf.causal.model import load_checkpoint
from fairseq_ext.models.protocol import Prompt
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.loops import Tokenizer
from fairseq_ext.ops.selection import among, count_true
from fairseq_ext.repeats.loops import find_loops
from fairseq_ext.training.criterion import Log, Sample, log_ratio, sum_logs
from fairseq_ext.training.micro_batches import Share
from fairseq_ext.unlikelihood.chat.rehearsal import Rehearsal, batch_of_repeats
from fairseq_ext.unlikelihood.chat.search import TrainingSearch
from fairseq_ext.unlikelihood.rollout import (
    Likelihood,
    Rehearsed,
    Reuse,
    Rollout,
    draw_sequence_level,
)

_CHECK_EVERY = 16  # Tokens. Deep in a loop, the model has no good alternative left to learn.
_CHECKS_A_DOUBLING = 16  # A long answer is checked so often while its length doubles.
_REHEARSED_NGRAM = 2
_QUOTED_NGRAM = 4
_REHEARSAL_NAMES = ("quote", "frame")  # The log's names for quotations and structured text.


@dataclass(frozen=True, kw_only=True)
class AnswerSettings:
    """What the flags of the task, the criterion and the model say about answers."""

    length: int
    """The most tokens of an answer."""
    search: TrainingSearch
    """How answers are decoded in training, unless the candidate rule has a search of its own."""
    max_tokens: int
    """The most positions of a decoding batch."""
    quotations: float
    """So many requests for a quotation are rehearsed with a batch, on average."""
    structured_texts: float
    """And so many for structured text."""
    train_subset: str
    has_adapters: bool


class _Answer(NamedTuple):
    generated: Generated
    """[length]"""
    lower_states: Tensor | None
    """[prompt + length - 1, width], the output of the frozen lower blocks, if a pass skips them."""


def count_clean_answers(before: int, logs: list[Log]) -> int:
    """Count the fresh answers since the last update that had a loop, given that count `before`."""
    if sum_logs(logs, "fresh_loops"):
        return 0
    return before + int(sum_logs(logs, "fresh_answers"))


def _draw_count(mean: float, generator: random.Random) -> int:
    """Round a number up or down, with the odds that keep its mean."""
    return math.floor(mean + generator.random())


class Answers:
    """The `RolloutSource` of a chat model: its answers to the batch's prompts."""

    def __init__(self, folder: ChatFolder, settings: AnswerSettings) -> None:
        self._folder = folder
        self._settings = settings
        self.ends = folder.template.ends
        self.tokenizer: Tokenizer | None = folder.template
        self._round: tuple[int, ...] | None = None
        self._round_answers: dict[int, _Answer] = {}
        self._fresh_answers = 0
        self._fresh_loops = 0

    def is_sequence_level(self, model: BaseFairseqModel, sample: Sample, rate: float) -> bool:
        """Decide whether the model's own answers are scored.

        Without given answers, they are all there is to learn from or to validate on.
        """
        if not model.training:
            return not sample["split_has_answers"]
        if sample.get("is_dummy") or not rate:
            return False
        has_given_answers = sample["ntokens"] > 0
        return not has_given_answers or draw_sequence_level(rate)

    def roll_out(
        self, model: BaseFairseqModel, sample: Sample, per_row: int | None, rule: Rule
    ) -> Rollout:
        """Answer the batch's prompts. A training batch takes its answers from its round's."""
        prompts = sample["prompts"]
        reuse = None
        if model.training and sample.get("round"):
            self._answer_round(model, sample["round"], rule)
            ids = tuple(sample["id"].tolist())
            answers = [self._round_answers[prompt_id] for prompt_id in ids]
            reuse = Reuse(self._round, ids)
        else:
            unpadded = [prompt[prompt != NO_TOKEN].tolist() for prompt in prompts]
            answers = self._answer(model, unpadded, rule)
        generated = Generated.stack([answer.generated for answer in answers], NO_TOKEN)
        # An answer's last token predicts nothing.
        is_last = generated.tokens[:, 1:] == NO_TOKEN
        answer_inputs = generated.tokens[:, :-1].masked_fill(is_last, NO_TOKEN)
        inputs = {"src_tokens": torch.cat([prompts, answer_inputs], dim=1)}
        states = [answer.lower_states for answer in answers if answer.lower_states is not None]
        if len(states) == len(answers):
            inputs["lower_states"] = pad_sequence(states, batch_first=True).to(prompts.device)
        return Rollout(prompts, generated, inputs, may_end=True, reuse=reuse)

    def true_text(self, sample: Sample) -> Rollout:
        """Return the given answers, cut to the length of the model's own, which bounds memory."""
        targets = sample["target"]
        is_past_limit = (targets != NO_TOKEN).cumsum(dim=1) > self._settings.length
        targets = targets.masked_fill(is_past_limit, NO_TOKEN)
        tokens = sample["net_input"]["src_tokens"].masked_fill(is_past_limit, NO_TOKEN)
        return Rollout(targets[:, :0], Generated(targets), {"src_tokens": tokens}, may_end=True)

    def _answer_round(self, model: BaseFairseqModel, described: Sample, rule: Rule) -> None:
        """Answer all prompts of the round that a batch describes, unless an earlier batch has."""
        key = (described["epoch"], *described["ids"])
        if key == self._round:
            return
        self._round_answers = {}  # This frees their states.
        answers = self._answer(model, described["prompts"], rule)
        self._round = key
        self._round_answers = dict(zip(described["ids"], answers, strict=True))
        for number, answer in enumerate(answers):
            if not self._settings.search.tempts(number):
                self._fresh_answers += 1
                self._fresh_loops += self._has_loop(answer.generated.tokens.tolist())

    def _answer(
        self, model: BaseFairseqModel, prompts: list[list[int]], rule: Rule
    ) -> list[_Answer]:
        with model.decoder.recording_states() as record:
            texts = self._generate(model, prompts, rule)
        answers = []
        for prompt, text in zip(prompts, texts, strict=True):
            tokens_read = prompt + text.tokens[:-1].tolist()
            answers.append(_Answer(text, record.states_of(tokens_read)))
        return answers

    def _generate(
        self, model: BaseFairseqModel, prompts: list[list[int]], rule: Rule
    ) -> list[Generated]:
        settings = self._settings
        give_up = self._is_stuck if model.training else None
        stops = Stops(settings.length, self.ends, give_up)
        uniforms = None
        if model.training and rule == GREEDY:
            rule = settings.search
            uniforms = settings.search.draw(len(prompts), stops.length)
        given = [Prompt(tokens) for tokens in prompts]
        return generate_all(model.decoder, given, rule, stops, settings.max_tokens, uniforms)

    def _is_stuck(self, answers: Tensor) -> Tensor:
        """Tell which of [rows, time] answers go round in a loop.

        It looks only at some lengths, and at long answers less often, which keeps the time linear.
        """
        length = answers.size(1)
        power_of_two = 2 ** length.bit_length() // 2  # The largest that is at most the length.
        interval = max(_CHECK_EVERY, power_of_two // _CHECKS_A_DOUBLING)
        if length % interval != 0:
            return answers.new_zeros(len(answers), dtype=torch.bool)
        return answers.new_tensor(self._have_loops(answers, cycles_only=True), dtype=torch.bool)

    def _have_loops(self, answers: Tensor, cycles_only: bool = False) -> list[bool]:
        """Tell for each of [rows, time] answers whether its text has a loop."""
        return [self._has_loop(row, cycles_only) for row in answers.tolist()]

    def _has_loop(self, answer: list[int], cycles_only: bool = False) -> bool:
        tokens = [token for token in answer if token != NO_TOKEN]
        text = self._folder.template.decode_answer(tokens)
        return any(find_loops(text, cycles_only))

    @cached_property
    def rehearsal(self) -> Rehearsal:
        conversations = self._folder.conversations(self._settings.train_subset)
        return Rehearsal(conversations, self._folder.template)

    def rehearse(
        self, model: BaseFairseqModel, sample: Sample, likelihood: Likelihood
    ) -> Rehearsed:
        """Score the repeats of made-up quotations and structured text, in training only."""
        batches = self._draw_rehearsals(sample) if model.training else {}
        losses = []
        tokens = 0
        log: Log = {}
        for name in _REHEARSAL_NAMES:
            log[f"{name}_loss"] = 0.0
            log[f"{name}_tokens"] = 0
        for name, batch in batches.items():
            loss = likelihood(batch)
            losses.append(loss)
            tokens += batch["ntokens"]
            log[f"{name}_loss"] = loss.detach()
            log[f"{name}_tokens"] = batch["ntokens"]
        return Rehearsed(losses, tokens, log)

    def _draw_rehearsals(self, sample: Sample) -> dict[str, Sample]:
        """Return a batch for each kind of rehearsal that has a repeat to score, by its name."""
        # A batch that is cut into micro-batches deals its rehearsals out among them.
        share = Share.of(sample)
        generator = random.Random(f"{torch.initial_seed()} {share.ids}")
        quotations = _draw_count(self._settings.quotations, generator)
        structured_texts = _draw_count(self._settings.structured_texts, generator)
        drawn = {
            "quote": self.rehearsal.quotations(quotations, generator),
            "frame": self.rehearsal.structured_texts(structured_texts, generator),
        }
        device = sample["id"].device
        batches = {}
        for name, of_whole_batch in drawn.items():
            examples = of_whole_batch[share.number :: share.total]
            if not examples:
                continue
            quoted_n = _QUOTED_NGRAM if name == "quote" else None
            batch = batch_of_repeats(examples, _REHEARSED_NGRAM, quoted_n)
            if batch["ntokens"]:
                batches[name] = utils.apply_to_sample(lambda values: values.to(device), batch)
        return batches

    def log(self, rollout: Rollout | None) -> Log:
        """Count the answers, those that loop, and those that end.

        The first batch of a round also logs its fresh answers: all that were not tempted.
        """
        fresh = {"fresh_answers": self._fresh_answers, "fresh_loops": self._fresh_loops}
        self._fresh_answers = 0
        self._fresh_loops = 0
        if rollout is None:
            return fresh | {"answers": 0, "answer_loops": 0, "answer_ends": 0}
        has_end = among(rollout.tokens, self.ends).any(dim=1)
        return fresh | {
            "answers": len(rollout.tokens),
            "answer_loops": sum(self._have_loops(rollout.tokens)),
            "answer_ends": count_true(has_end),
        }

    @staticmethod
    def reduce_metrics(logs: list[Log]) -> None:
        """Report the means of what `rehearse` and `log` have summed."""
        for name in _REHEARSAL_NAMES:
            log_ratio(f"{name}_loss", logs, f"{name}_loss", per=f"{name}_tokens")
        log_ratio("loop", logs, "answer_loops", per="answers", unit=1)
        log_ratio("fresh_loop", logs, "fresh_loops", per="fresh_answers", unit=1)
        log_ratio("end", logs, "answer_ends", per="answers", unit=1)

    def load_reference(self, given: str | None, start: str | None) -> BaseFairseqModel | None:
        if given:
            return load_checkpoint(Path(given), self._folder)
        if self._settings.has_adapters:
            return None
        path = Path(start) if start else self._folder.path / "model.pt"
        return load_checkpoint(path, self._folder)
