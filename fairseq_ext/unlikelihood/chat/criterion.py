"""The two unlikelihood criterions under `--task chat`, where a row has a prompt and may end."""

import random
from pathlib import Path
from typing import Any, ClassVar

import torch
from fairseq import utils
from fairseq.models import BaseFairseqModel
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fairseq_ext.errors import InputError
from fairseq_ext.hf.model import load_checkpoint
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.selection import among, count
from fairseq_ext.repeats.loops import find_loops
from fairseq_ext.training.criterion import Log, Result, Sample, log_mean, total
from fairseq_ext.unlikelihood.answering import ANSWER_LENGTH, Stops, answer_prompts
from fairseq_ext.unlikelihood.chat.rehearsal import repeats_of
from fairseq_ext.unlikelihood.reference_model import ReferenceModel
from fairseq_ext.unlikelihood.rollout import Rollout
from fairseq_ext.unlikelihood.search import GREEDY, TEXT, GenerationConfig, Rule
from fairseq_ext.unlikelihood.sequence_criterion import SequenceCriterion
from fairseq_ext.unlikelihood.token_criterion import TokenCriterion

OPENING_LENGTH = 8
"""By default, so many of an answer's first tokens are sampled."""

_OPENING = GenerationConfig(top_k=10)
_CHECK_EVERY = 16  # Tokens. Deep in a loop, the model has no good alternative left to learn.
_REHEARSED_NGRAM = 2


class ChatTokenCriterion(TokenCriterion):
    cfg: Any
    defaults: ClassVar = {
        "ul_continuation_length": ANSWER_LENGTH,
        "ul_seq_rate": 1.0,
        "ul_candidates": "loop",
        "ul_seq_weight": 2.0,
        "ul_kl_weight": 1.0,
    }

    def __init__(self, cfg: Any, task: Any) -> None:
        super().__init__(cfg, task)
        self._ends = task.folder.template.ends
        if {*self._ends} & {*self.always}:
            raise InputError("the end of a turn cannot be in --ul-always-penalize")
        for name in ("ul_prefix_length", "ul_prefixes_per_row"):
            if getattr(cfg, name, None):
                raise InputError(
                    f"--task chat gives whole prompts, so has no --{name.replace('_', '-')}"
                )
        has_detours = str(getattr(cfg, "ul_candidates", "")) == "completion"
        if task.cfg.sampled_opening and has_detours:
            raise InputError(
                "--ul-candidates completion varies the answers by its detours, so takes no "
                "--sampled-opening"
            )
        self._opening = task.cfg.sampled_opening
        if self._opening is None:
            self._opening = 0 if has_detours else OPENING_LENGTH
        self.reader = task.folder.template
        self.never = [*self.never, *self._ends]
        self._round: list[int] | None = None
        self._answers: dict[int, Tensor] = {}
        self._memos: dict[tuple[int, ...], dict[str, Tensor]] = {}

    def compute(self, model: BaseFairseqModel, sample: Sample) -> Result:
        loss, size, log = super().compute(model, sample)
        log["ntokens"] = log["nll_tokens"] + log.get("seq_tokens", 0)
        generator = random.Random(f"{torch.initial_seed()} {sample['id'].tolist()}")
        rehearsal, cfg = self.task.rehearsal if model.training else None, self.task.cfg
        drawn = {
            "quote": rehearsal.quotations(cfg.quotations, generator) if rehearsal else [],
            "frame": rehearsal.frames(cfg.frames, generator) if rehearsal else [],
        }
        for name, examples in drawn.items():
            log |= {f"{name}_loss": 0.0, f"{name}_tokens": 0}
            if examples and (rows := repeats_of(examples, _REHEARSED_NGRAM))["ntokens"]:
                rows = utils.apply_to_sample(lambda x: x.to(sample["id"].device), rows)
                added, tokens = self.token_loss(model, rows, 0.0).loss, rows["ntokens"]
                loss, size = loss + added, size + (0 if self.cfg.sentence_avg else tokens)
                log |= {f"{name}_loss": added.detach(), f"{name}_tokens": tokens}
                log["ntokens"] += tokens
        return loss, size, log

    def roll_out(
        self, model: BaseFairseqModel, sample: Sample, per_row: int | None, rule: Rule = GREEDY
    ) -> Rollout:
        """A training batch takes its answers from its round's, which the first one decodes."""
        prompts = sample["prompts"]
        if not (model.training and sample.get("round")):
            own = [row[row != NO_TOKEN].tolist() for row in prompts]
            return _rollout(prompts, self._answer(model, own, rule), None)
        if sample["round"] != self._round:
            _, *ids = self._round = sample["round"]
            examples = self.task.dataset(self.task.cfg.train_subset).examples
            found = self._answer(model, [examples[i].prompt for i in ids], rule)
            self._answers, self._memos = dict(zip(ids, found, strict=True)), {}
        batch = tuple(sample["id"].tolist())
        return _rollout(
            prompts, [self._answers[i] for i in batch], self._memos.setdefault(batch, {})
        )

    def _answer(
        self, model: BaseFairseqModel, prompts: list[list[int]], rule: Rule
    ) -> list[Tensor]:
        """Each prompt's [lines, length] record."""
        give_up = self._is_stuck if model.training else None
        stops = Stops(self._ends, self.cfg.ul_continuation_length, give_up)
        size, uniforms = self.task.cfg.decode_max_tokens, None
        if model.training and self._opening:
            rule, uniforms = _OPENING, torch.rand(len(prompts), stops.length)
            uniforms[:, self._opening :] = 0  # That draws the best token.
        found = dict(answer_prompts(model.decoder, prompts, rule, stops, size, uniforms))
        return [found[number] for number in range(len(prompts))]

    def _is_stuck(self, answers: Tensor) -> Tensor:
        """[rows, time] -> [rows]. Long answers are read less often, which keeps the time linear."""
        if answers.size(1) % max(_CHECK_EVERY, 2 ** answers.size(1).bit_length() // 32):
            return answers.new_zeros(len(answers), dtype=torch.bool)
        return answers.new_tensor(self._loops(answers, cycles_only=True), dtype=torch.bool)

    def _loops(self, answers: Tensor, cycles_only: bool = False) -> list[bool]:
        texts = (self.reader.text([t for t in row if t != NO_TOKEN]) for row in answers.tolist())
        return [any(find_loops(text, cycles_only)) for text in texts]

    def repetition_log(self, rollout: Rollout | None) -> Log:
        log: Log = {"answers": 0, "answer_loops": 0, "answer_ends": 0}
        if rollout is not None:
            tokens = rollout.tokens
            ended = among(tokens, self._ends).any(dim=1)
            log = {
                "answers": len(tokens),
                "answer_loops": sum(self._loops(tokens)),
                "answer_ends": count(ended),
            }
        return super().repetition_log(rollout) | log

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[Log]) -> None:
        super().reduce_metrics(logging_outputs)
        for name in ("quote", "frame"):
            sums = (total(logging_outputs, f"{name}_{x}") for x in ("loss", "tokens"))
            log_mean(f"{name}_loss", *sums)
        for name in ("loop", "end"):
            found = total(logging_outputs, f"answer_{name}s")
            log_mean(name, found, total(logging_outputs, "answers"), unit=1)


class ChatCriterion(ChatTokenCriterion, SequenceCriterion):
    def _load_ref_model(self) -> ReferenceModel:
        if self.task.has_adapters and not self.cfg.ul_kl_model:
            return ReferenceModel(None)
        folder = self.task.folder
        path = self.cfg.ul_kl_model or self.cfg.finetune_from_model or folder.path / "model.pt"
        return ReferenceModel(load_checkpoint(Path(path), folder))

    def _is_sequence_level(self, model: BaseFairseqModel, sample: Sample) -> bool:
        """Without given answers, the model's own are all there is to learn from or to score."""
        if not model.training:
            return not sample["split_has_answers"]
        if sample.get("is_dummy") or not self.cfg.ul_seq_rate:
            return False
        return not sample["ntokens"] or super()._is_sequence_level(model, sample)

    def _check_rows(self, sample: Sample) -> None:
        """Every row has a prompt."""


def _rollout(prompts: Tensor, records: list[Tensor], memo: dict[str, Tensor] | None) -> Rollout:
    record = pad_sequence([one.T for one in records], True, NO_TOKEN).transpose(1, 2)
    # An answer's last token predicts nothing.
    given = record[:, TEXT, :-1].masked_fill(record[:, TEXT, 1:] == NO_TOKEN, NO_TOKEN)
    return Rollout(prompts, record, {"src_tokens": torch.cat([prompts, given], dim=1)}, True, memo)
