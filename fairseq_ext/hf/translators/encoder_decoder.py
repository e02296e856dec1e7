"""A Hugging Face encoder-decoder, set to one direction, and translating text with it."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from fairseq_ext.errors import InputError
from fairseq_ext.files.text import clean_line
from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.hf.pretrained import (
    HfTokenizer,
    Network,
    is_translator,
    load_config,
    load_encoder_decoder,
    load_tokenizer,
)
from fairseq_ext.hf.translators.directions import Direction, choose_direction
from fairseq_ext.runtime.text.source import SourceReader
from fairseq_ext.tokenization.languages import UNNAMED_LANGUAGES, check_direction
from fairseq_ext.tokenization.subwords import SentencePieces, Subwords
from fairseq_ext.tokenization.tokenizer import Tokenizer

_USUAL_POSITIONS = 512  # For a model whose config gives no limit.
# A translation may take so many tokens for each of the longest source's, and so many more.
_TOKENS_PER_SOURCE_TOKEN = 3
_EXTRA_TOKENS = 30

_SPECIAL_SYMBOLS = ["<s>", "<pad>", "</s>", "<unk>"]
# A student with subwords of its own reads these signs, and would learn to drop them if its teacher
# never saw any.
_PLAINER_SIGNS = {
    **dict.fromkeys(("« ", " »", "«", "»"), '"'),
    **dict.fromkeys("‹›´`′", "'"),
    **dict.fromkeys("‒–—―−", "-"),
    "…": "...",
}


class EncoderDecoder:
    """A Hugging Face translator for one direction. Its weights load only once they are needed."""

    def __init__(
        self, name: str, source: str | None, target: str | None, prefix: str | None = None
    ) -> None:
        """Read the model's config and tokenizer, and set it to the languages given.

        A `prefix` for each source replaces what the model's files say of its languages.
        """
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
            unnamed_source, unnamed_target = UNNAMED_LANGUAGES
            self.direction = Direction(source or unnamed_source, target or unnamed_target, prefix)
        check_direction(self.direction.source_lang, self.direction.target_lang)
        self.positions = getattr(self.config, "max_position_embeddings", _USUAL_POSITIONS)

    @cached_property
    def model(self) -> Network:
        return load_encoder_decoder(self.name)

    def encode(self, text: str) -> list[int]:
        """Respell a source as a student would read it, and tokenize it."""
        return self.tokenize(self._respeller.respell(text))

    def tokenize(self, text: str) -> list[int]:
        """Give the ids of a source as it is written, with all its special tokens."""
        return self.tokenizer(self.direction.prefix + text, verbose=False)["input_ids"]

    def can_read(self, source: list[int]) -> bool:
        """Tell whether a result of `encode` has text, and no unknown token in that text."""
        if source == self.empty_source:
            return False
        unknown = self.tokenizer.unk_token_id
        return source.count(unknown) <= self.empty_source.count(unknown)

    @cached_property
    def _respeller(self) -> "_Respeller":
        return _Respeller(self.tokenizer, self.direction.languages)

    @cached_property
    def empty_source(self) -> list[int]:
        """The ids of the prefix and the special tokens that every source has."""
        return self.tokenize("")

    @cached_property
    def start_tokens(self) -> list[int]:
        """The tokens that the decoder reads before it writes the first of the text."""
        language = self.direction.target_token
        if language is not None:
            # The first mBART ends its sources in their language, and starts from one alone.
            is_first_mbart = self.config.model_type == "mbart" and not self.tokenizer.prefix_tokens
            return [language] if is_first_mbart else [self.tokenizer.eos_token_id, language]

        generation_config = self.model.generation_config
        first = generation_config.decoder_start_token_id
        if first is None:
            first = getattr(self.config, "decoder_start_token_id", None)
        if first is None:
            raise InputError(f"'{self.name}' has no decoder_start_token_id in its config")
        if generation_config.forced_bos_token_id is not None:
            return [first, generation_config.forced_bos_token_id]
        # Some BARTs have learnt to write beginning-of-sentence first, and some have not.
        second = self._likeliest_token_after(first)
        return [first, second] if second == self.tokenizer.bos_token_id else [first]

    @torch.no_grad()
    @without_cudnn_attention()
    def _likeliest_token_after(self, first: int) -> int:
        """Return what the decoder writes after its first token, for a short source."""
        source = self._to_device([self.tokenize("A.")])
        previous = self._to_device([[first]])
        logits = self.model(input_ids=source, decoder_input_ids=previous).logits
        return int(logits.argmax())

    def translate(self, sources: Sequence[list[int]], beam: int) -> list[str]:
        """Translate one batch of results of `encode`.

        A source with a word that the model cannot read gets a blank, since its translation would
        lack that word. So does one whose translation does not end.
        """
        translations = [""] * len(sources)
        readable = [index for index, source in enumerate(sources) if self.can_read(source)]
        if readable:
            texts = self._generate([sources[index] for index in readable], beam)
            for index, text in zip(readable, texts, strict=True):
                translations[index] = text
        return translations

    @torch.inference_mode()
    @without_cudnn_attention()
    def _generate(self, sources: list[list[int]], beam: int) -> list[str]:
        """Run the model's own beam search. A translation that does not end gives a blank."""
        model = self.model
        tokenizer = self.tokenizer
        start = self.start_tokens
        batch = tokenizer.pad({"input_ids": sources}, return_tensors="pt").to(model.device)
        longest_source = max(len(source) for source in sources)
        max_length = _TOKENS_PER_SOURCE_TOKEN * longest_source + _EXTRA_TOKENS
        outputs = model.generate(
            **batch,
            decoder_input_ids=self._to_device([start] * len(sources)),
            decoder_start_token_id=start[0],
            forced_bos_token_id=None,
            forced_eos_token_id=None,
            do_sample=False,
            num_beams=beam,
            num_return_sequences=1,
            max_length=min(max_length, self.positions),
        )
        written = outputs[:, len(start) :]
        texts = tokenizer.batch_decode(written, skip_special_tokens=True)
        ended = (written == tokenizer.eos_token_id).any(dim=1).tolist()
        return [
            clean_line(text) if has_ended else ""
            for text, has_ended in zip(texts, ended, strict=True)
        ]

    def _to_device(self, rows: list[list[int]]) -> Tensor:
        return torch.tensor(rows, device=self.model.device)


class _Respeller:
    """Spells a source as `translate` does, by what a tokenizer of `transformers` knows."""

    def __init__(self, tokenizer: HfTokenizer, languages: tuple[str, str]) -> None:
        subwords = _TokenizerSubwords(tokenizer)
        source_symbols = _SPECIAL_SYMBOLS + subwords.vocabulary()
        our_tokenizer = Tokenizer(subwords, source_symbols, [], languages)
        self._reader = SourceReader(our_tokenizer)
        self._substitutes = {}
        for sign, plainer in _PLAINER_SIGNS.items():
            if our_tokenizer.knows(plainer) and not our_tokenizer.knows(f"a{sign}a"):
                self._substitutes[sign] = plainer

    def respell(self, text: str) -> str:
        """Spell a source for the model. A sign that it lacks gives way to a plainer one, or goes.

        A word that it cannot read stays.
        """
        for sign, plainer in self._substitutes.items():
            text = text.replace(sign, plainer)
        return self._reader.read_paired(text).spelled


class _TokenizerSubwords(Subwords):
    """Cuts text with a tokenizer of `transformers`."""

    def __init__(self, tokenizer: HfTokenizer) -> None:
        self._tokenizer = tokenizer
        self._symbols = {token: symbol for symbol, token in tokenizer.get_vocab().items()}
        self._symbols.pop(tokenizer.unk_token_id, None)
        # Marian's ids may be in any order, so only its source's model shows how common each is.
        files = getattr(tokenizer, "spm_files", None)
        self._scorer = SentencePieces(Path(files[0])) if files else Subwords()

    def cut(self, line: str) -> list[str]:
        tokens = self._tokenizer(line, add_special_tokens=False, verbose=False)["input_ids"]
        return [self._symbols.get(token, "<unk>") for token in tokens]

    def vocabulary(self) -> list[str]:
        """List the subwords in the order of their ids."""
        return [self._symbols[token] for token in sorted(self._symbols)]

    def score(self, subword: str) -> float:
        return self._scorer.score(subword)
