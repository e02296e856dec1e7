"""A Hugging Face encoder-decoder, set to one direction, and translating text with it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from fairseq_ext.errors import InputError
from fairseq_ext.files.text import clean_line
from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.hf.pretrained import (
    is_translator,
    load_config,
    load_encoder_decoder,
    load_tokenizer,
)
from fairseq_ext.hf.translators.directions import Direction, choose_direction
from fairseq_ext.hf.translators.text_reader import TextReader
from fairseq_ext.tokenization.languages import UNNAMED, check_direction

_USUAL_POSITIONS = 512
_GROWTH = 3
_ROOM = 30


class EncoderDecoder:
    """The weights are loaded only once they are needed."""

    def __init__(
        self, name: str, source: str | None, target: str | None, prefix: str | None = None
    ) -> None:
        """A `prefix` for each source replaces what the model's files say of its languages."""
        self.name = name
        self.config = load_config(name)
        if not is_translator(self.config):
            raise InputError(
                f"'{name}' has no encoder and decoder for text, so it is no translator"
            )
        self.tokenizer = load_tokenizer(name)
        if prefix is None:
            self.direction = choose_direction(name, self.config, self.tokenizer, source, target)
        else:
            self.direction = Direction(source or UNNAMED[0], target or UNNAMED[1], prefix)
        check_direction(*self.direction[:2])
        self.positions = getattr(self.config, "max_position_embeddings", _USUAL_POSITIONS)

    @cached_property
    def model(self) -> Any:
        return load_encoder_decoder(self.name)

    def encode(self, text: str) -> list[int]:
        """Respell a source as a student would read it, and tokenize it."""
        return self.tokenize(self._reader.respell(text))

    def tokenize(self, text: str) -> list[int]:
        """Give the ids of a source as it is written, with all its special tokens."""
        return self.tokenizer(self.direction.prefix + text, verbose=False)["input_ids"]

    def can_read(self, source: list[int]) -> bool:
        """Tell whether a result of `encode` has text, and no unknown token in that text."""
        unknown = self.tokenizer.unk_token_id
        return source != self._frame and source.count(unknown) <= self._frame.count(unknown)

    @cached_property
    def _reader(self) -> TextReader:
        return TextReader(self.tokenizer, self.direction[:2])

    @cached_property
    def _frame(self) -> list[int]:
        """The prefix and the special tokens that every source has."""
        return self.tokenize("")

    @cached_property
    @torch.no_grad()
    @without_cudnn_attention()
    def start(self) -> list[int]:
        """The tokens that the decoder reads before it writes the first of the text."""
        settings = self.model.generation_config
        tokenizer = self.tokenizer
        first = settings.decoder_start_token_id
        language = self.direction.target_token
        if first is None:
            first = getattr(self.config, "decoder_start_token_id", None)
        if language is not None:  # The first mBART ends its sources in their language.
            is_alone = self.config.model_type == "mbart" and not tokenizer.prefix_tokens
            return [language] if is_alone else [tokenizer.eos_token_id, language]
        if first is None:
            raise InputError(f"'{self.name}' has no decoder_start_token_id in its config")
        if settings.forced_bos_token_id is not None:
            return [first, settings.forced_bos_token_id]
        # Some BARTs have learnt to write beginning-of-sentence first, and some have not.
        read = self._tensor([self.tokenize("A.")])
        written = self._tensor([[first]])
        best = int(self.model(input_ids=read, decoder_input_ids=written).logits.argmax())
        return [first, best] if best == tokenizer.bos_token_id else [first]

    def translate(self, sources: Sequence[list[int]], beam: int) -> list[str]:
        """Translate one batch of results of `encode`.

        A source with a word that the model cannot read gets a blank, since its translation would
        lack that word. So does one whose translation does not end.
        """
        readable = [source for source in sources if self.can_read(source)]
        texts = iter(self._generate(readable, beam) if readable else [])
        return [next(texts) if self.can_read(source) else "" for source in sources]

    @torch.inference_mode()
    @without_cudnn_attention()
    def _generate(self, sources: Sequence[list[int]], beam: int) -> list[str]:
        model = self.model
        tokenizer = self.tokenizer
        start = self.start
        batch = tokenizer.pad({"input_ids": list(sources)}, return_tensors="pt").to(model.device)
        most = min(_GROWTH * max(map(len, sources)) + _ROOM, self.positions)
        found = model.generate(
            **batch,
            decoder_input_ids=self._tensor([start] * len(sources)),
            decoder_start_token_id=start[0],
            forced_bos_token_id=None,
            forced_eos_token_id=None,
            do_sample=False,
            num_beams=beam,
            num_return_sequences=1,
            max_length=most,
        )[:, len(start) :]
        texts = tokenizer.batch_decode(found, skip_special_tokens=True)
        ends = (found == tokenizer.eos_token_id).any(dim=1).tolist()
        return [clean_line(text) if end else "" for text, end in zip(texts, ends, strict=True)]

    def _tensor(self, rows: list[list[int]]) -> torch.Tensor:
        return torch.tensor(rows, device=self.model.device)
