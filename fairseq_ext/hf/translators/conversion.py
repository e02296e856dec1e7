"""From a Hugging Face translator to a teacher, which is checked against the original."""

import logging
import random
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from fairseq import models
from fairseq.data import data_utils
from torch import Tensor

from fairseq_ext.checkpoints.reading import single_precision
from fairseq_ext.checkpoints.start import training_config, write_start
from fairseq_ext.data.vocabularies import Vocabularies
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import new_folder, writing
from fairseq_ext.files.text import clean_line
from fairseq_ext.flags import flag_of
from fairseq_ext.gpu.guard import difference
from fairseq_ext.hf.translators.directions import marker_tokens
from fairseq_ext.hf.translators.encoder_decoder import EncoderDecoder
from fairseq_ext.hf.translators.vocabulary import Side, write_vocabulary
from fairseq_ext.hf.translators.weights import BY_TEXT, FAMILIES, fairseq_flags, to_fairseq
from fairseq_ext.tokenization.special_ids import EOS, PAD, UNK
from fairseq_ext.tokenization.tokenizer import Tokenizer
from fairseq_ext.transformer.framed import ARCHITECTURE, Frame, FramedTransformer, framed

logger = logging.getLogger(__name__)

_BAN = 50.0
"""Nats that are taken from a token that is no text. Infinity would spoil fine-tuning's reward."""
_TOLERANCE = 1e-3
_PLAIN = "The council met again"
_SAMPLES = (
    _PLAIN,
    "It's 3.5 km (or more), isn't it? “Yes” – 1,200 m² for €40…",
    "Größere Änderungen, déjà vu, ¿qué año?",
    "Привет, мир. 你好，世界。مرحبا 🙂",
)
_MADE_UP = 200
_PIECES = 12


def import_translator(translator: EncoderDecoder, out: Path) -> None:
    """Write `model.pt`, its dictionaries and its subword models to a new folder."""
    if translator.config.model_type not in FAMILIES:
        raise InputError(
            f"'{translator.name}' is a {translator.config.model_type} model, and only Marian, "
            f"M2M100, NLLB, BART and mBART can be converted; {BY_TEXT}"
        )
    with new_folder(out) as draft:
        sides = write_vocabulary(translator, draft)
        words = Vocabularies(draft, *translator.direction[:2])
        _write_counts(words)
        cfg, teacher = _convert(translator, sides, words, out)
        sources = _check_tokens(translator, teacher, sides, words)
        gap = _check_logits(translator, teacher, sides, sources)
        markers = torch.tensor([-1, *marker_tokens(translator.tokenizer)])
        is_marker = torch.isin(sides[1].ids, markers)
        is_marker[[EOS, UNK]] = False
        teacher.decoder.output_projection.bias[is_marker] -= _BAN
        with writing(out):
            write_start(draft / "model.pt", cfg, teacher.state_dict())
    logger.info("its tokens equal the original's, and its logits differ by %.1g of their size", gap)
    logger.info("wrote %s, which translates %s to %s", out / "model.pt", *translator.direction[:2])


def _write_counts(words: Vocabularies) -> None:
    """Store the order of frequency as the dictionaries' counts, since the ids may have another."""
    words.complete_counts()
    dictionaries = words.source_dictionary, words.target_dictionary
    for dictionary, file in zip(dictionaries, words.files, strict=True):
        dictionary.save(str(file))


def _frame(translator: EncoderDecoder, source: Side, target: Side) -> Frame:
    """As the tokenizer frames an empty source."""
    ids = translator.tokenize("")
    end = translator.tokenizer.eos_token_id
    if ids.count(end) != 1:
        raise _differs(translator, "it does not end a source with one end-of-sentence")
    before = ids[: ids.index(end)]
    after = ids[ids.index(end) + 1 :]
    return Frame(source.symbols(before), source.symbols(after), target.symbols(translator.start))


@single_precision()
def _convert(
    translator: EncoderDecoder, sides: list[Side], words: Vocabularies, out: Path
) -> tuple[Any, FramedTransformer]:
    flags = ["--task", "translation", "--arch", ARCHITECTURE, *fairseq_flags(translator.model)]
    flags += ["--source-lang", words.source_lang, "--target-lang", words.target_lang]
    frame = asdict(_frame(translator, *sides)).items()
    cfg = training_config(out, [*flags, *(f"{flag_of(name)}={value}" for name, value in frame)])
    teacher = models.build_model(cfg.model, words).eval().requires_grad_(False)
    for name, weight in to_fairseq(translator.model, *(side.ids for side in sides)).items():
        teacher.get_parameter(name).copy_(weight)
    teacher.upgrade_state_dict(teacher.state_dict())  # It repairs the encoder of fairseq 0.12.2.
    return cfg, teacher


def _differs(translator: EncoderDecoder, how: str) -> InputError:
    return InputError(f"'{translator.name}' cannot be converted: {how}; {BY_TEXT}")


def _texts(tokenizer: Any, ours: Tokenizer, side: Side) -> list[str]:
    """Some sentences, the tokens that were added to the model, and text made of its own pieces."""
    markers = marker_tokens(tokenizer)
    draw = random.Random(0)
    numbered = zip(ours.source, side.ids.tolist(), strict=True)
    pieces = [piece for piece, number in numbered if number >= 0 and number not in markers]
    added = [token for token, n in tokenizer.get_added_vocab().items() if n not in markers]
    made_up = (ours.join(draw.choices(pieces, k=_PIECES)) for _ in range(_MADE_UP))
    texts = map(clean_line, (*_SAMPLES, *added, *made_up))
    # The original would take text that spells a special token for that token.
    special = tokenizer.all_special_tokens
    return [text for text in texts if not any(token in text for token in special)]


def _check_tokens(
    translator: EncoderDecoder, teacher: FramedTransformer, sides: list[Side], words: Vocabularies
) -> list[list[int]]:
    """The result has the sources that were tried."""
    theirs = translator.tokenizer
    sources = []
    reader = words.tokenizer()
    writer = words.target_tokenizer()
    for text in _texts(theirs, reader, sides[0]):
        source, target = (one.encode(one.cut(text)) for one in (reader, writer))
        ours = sides[0].ids[framed(teacher.encoder, torch.tensor([source]))[0]].tolist()
        labels = theirs(text_target=text, add_special_tokens=False)["input_ids"]
        if ours != translator.tokenize(text) or sides[1].ids[target[:-1]].tolist() != labels:
            raise _differs(translator, f"its tokenizer cuts {text!r} in another way")
        if text == _PLAIN and UNK not in target and reader.text(target) != theirs.decode(labels):
            raise _differs(translator, f"its tokenizer joins {text!r} in another way")
        sources.append(source)
    return sources


@torch.no_grad()
def _check_logits(
    translator: EncoderDecoder, teacher: FramedTransformer, sides: list[Side], rows: list[list[int]]
) -> float:
    """Ours, in a padded batch and alone, against those of `transformers` for each pair alone."""
    most = min(teacher.max_positions())
    size = len(sides[1].dictionary)
    sources = [row[-most:] for row in rows[: len(_SAMPLES) + 2]]
    targets = [[EOS, *(min(max(t, UNK), size - 1) for t in row[1:])] for row in sources[::-1]]
    known = sides[1].ids >= 0

    def ours(sources: list[list[int]], targets: list[list[int]]) -> Tensor:
        tokens, previous = (
            data_utils.collate_tokens(list(map(torch.tensor, side)), PAD, left_pad=side is sources)
            for side in (sources, targets)
        )
        return teacher(tokens, None, previous)[0]

    gaps = []
    for source, target, padded in zip(sources, targets, ours(sources, targets), strict=True):
        read = sides[0].ids[framed(teacher.encoder, torch.tensor([source]))]
        written = torch.tensor([translator.start + sides[1].ids[target[1:]].tolist()])
        logits = translator.model(input_ids=read, decoder_input_ids=written).logits[0]
        expected = logits[-len(target) :, sides[1].ids[known]]
        for found in (padded[: len(target)], ours([source], [target])[0]):
            gaps.append(difference(found[:, known], expected))
    if not (gap := float(torch.tensor(gaps).max())) <= _TOLERANCE:
        raise _differs(translator, f"its logits differ from fairseq's by {gap:.1g} of their size")
    return gap
