"""A checkpoint's language model or a GPT-2, ready to score and to continue text."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_ext.checkpoints.placement import Placement
from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.data.text_folder import TextFolder
from fairseq_ext.errors import InputError, overflow
from fairseq_ext.hf.conversion import as_stock_model
from fairseq_ext.hf.pretrained import is_checkpoint, load_pretrained
from fairseq_ext.unlikelihood.continuation import continue_text
from fairseq_ext.unlikelihood.output_layer import logits
from fairseq_ext.unlikelihood.search import TEXT, GenerationConfig

_PROJECTION_ROWS = 256


class LanguageModel:
    """Takes and returns tensors on the CPU."""

    def __init__(self, path: str, folder: TextFolder, placement: Placement) -> None:
        dictionary = folder.dictionary
        if is_checkpoint(path):
            checkpoint = Checkpoint(Path(path))
            cfg, model = checkpoint.cfg, checkpoint.build_language_model(dictionary)
        else:
            source, tokenizer = load_pretrained(path)
            ours = folder.tokenizer and folder.tokenizer.get_vocab()
            if source.config.model_type != "gpt2" or tokenizer.get_vocab() != ours:
                raise InputError(
                    f"{path} is no GPT-2 with the tokenizer of {folder.path}; to measure it as it "
                    "is, give a file of prompts as DATA"
                )
            cfg, model = as_stock_model(source, tokenizer, dictionary, folder.path)
        self.decoder = model.eval().requires_grad_(False).to(*placement).decoder
        self.path, self.device, self.pad = path, placement.device, dictionary.pad()
        self.block_size: int = cfg.task.tokens_per_sample
        self._start = [dictionary.bos()] if cfg.task.add_bos_token else []

    def _inputs(self, tokens: Tensor) -> Tensor:
        start = tokens.new_tensor(self._start).expand(len(tokens), -1)
        return torch.cat([start, tokens], dim=1).to(self.device)

    @torch.no_grad()
    def score(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The targets' negative log-likelihoods, and the top-1 predictions, all [batch, time].

        `inputs` may be longer than `targets`; its last positions predict them. Padding scores 0.
        """
        inputs = self._inputs(inputs)
        limit = getattr(self.decoder.embed_positions, "max_positions", inputs.size(1))
        if inputs.size(1) > limit:
            raise InputError(
                f"{self.path} has {limit} positions, too few for {inputs.size(1)} tokens; "
                "lower --tokens-per-sample or the lengths"
            )
        features = self.decoder.extract_features(inputs, None)[0][:, -targets.size(1) :]
        nll, best = [], []
        for rows, wanted in zip(
            features.flatten(0, 1).split(_PROJECTION_ROWS),
            targets.to(self.device).flatten().split(_PROJECTION_ROWS),
            strict=True,
        ):
            scores = logits(self.decoder, rows).float()
            nll.append(F.cross_entropy(scores, wanted, ignore_index=self.pad, reduction="none"))
            best.append(scores.argmax(dim=1))
        losses = torch.cat(nll).view_as(targets).cpu()
        if not losses.isfinite().all():
            raise overflow(self.path)
        return losses, torch.cat(best).view_as(targets).cpu()

    def continue_text(self, prefixes: Tensor, search: GenerationConfig, uniforms: Tensor) -> Tensor:
        """[batch, time] prefixes and [batch, length] random draws -> [batch, length] tokens."""
        draws = uniforms.to(self.device)
        record = continue_text(self.decoder, self._inputs(prefixes), draws.size(1), search, draws)
        tokens = record[:, TEXT].cpu()
        if next(self.decoder.parameters()).dtype == torch.float16:  # Only this shows an overflow.
            self.score(torch.cat([prefixes, tokens[:, :-1]], dim=1), tokens)
        return tokens
