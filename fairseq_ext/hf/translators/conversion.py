"""From a Hugging Face translator to a teacher, which is checked against the original."""

import logging
import math
import random
from dataclasses import asdict
from pathlib import Path

import torch
from fairseq import models
from fairseq.data import data_utils
from omegaconf import DictConfig
from torch import Tensor

from fairseq_ext.checkpoints.reading import single_precision
from fairseq_ext.checkpoints.untrained import training_config, write_start
from fairseq_ext.data.vocabularies import Vocabularies
from fairseq_ext.errors import InputError
from fairseq_ext.files.staging import explain_write_errors, new_folder
from fairseq_ext.files.text import clean_line
from fairseq_ext.flags import flag_of
from fairseq_ext.gpu.guard import relative_difference
from fairseq_ext.hf.pretrained import HfTokenizer
from fairseq_ext.hf.translators.directions import marker_tokens
from fairseq_ext.hf.translators.encoder_decoder import EncoderDecoder
from fairseq_ext.hf.translators.vocabulary import Side, Sides, write_vocabulary
from fairseq_ext.hf.translators.weights import BY_TEXT, FAMILIES, NO_ID, fairseq_flags, to_fairseq
from fairseq_ext.tokenization.special_ids import EOS, PAD, UNK
from fairseq_ext.tokenization.tokenizer import Tokenizer
from fairseq_ext.transformer.special_tokens import (
    ARCHITECTURE,
    SpecialTokens,
    SpecialTokensTransformer,
    add_special_tokens,
)

logger = logging.getLogger(__name__)

_MARKER_PENALTY = 50.0
"""Nats that are taken from a token that is no text. Infinity would spoil fine-tuning's reward."""
_LOGIT_TOLERANCE = 1e-3

_PLAIN_SENTENCE = "The council met again"
_SENTENCES = (
    _PLAIN_SENTENCE,
    "It's 3.5 km (or more), isn't it? “Yes” – 1,200 m² for €40…",
    "Größere Änderungen, déjà vu, ¿qué año?",
    "Привет, мир. 你好，世界。مرحبا 🙂",
)
_MADE_UP_TEXTS = 200
_SUBWORDS_PER_TEXT = 12
_TEXTS_FOR_LOGITS = len(_SENTENCES) + 2


def import_translator(translator: EncoderDecoder, out: Path) -> None:
    """Write `model.pt`, its dictionaries and its subword models to a new folder."""
    if translator.config.model_type not in FAMILIES:
        raise InputError(
            f"'{translator.name}' is a {translator.config.model_type} model, and only Marian, "
            f"M2M100, NLLB, BART and mBART can be converted; {BY_TEXT}"
        )
    source_lang, target_lang = translator.direction.languages
    with new_folder(out) as draft:
        sides = write_vocabulary(translator, draft)
        vocabularies = Vocabularies(draft, source_lang, target_lang)
        _write_counts(vocabularies)
        cfg, teacher = _build_teacher(translator, sides, vocabularies, out)
        sources = _check_tokens(translator, teacher, sides, vocabularies)
        gap = _check_logits(translator, teacher, sides, sources[:_TEXTS_FOR_LOGITS])
        _penalise_markers(teacher, translator.tokenizer, sides.target)
        with explain_write_errors(out):
            write_start(draft / "model.pt", cfg, teacher.state_dict())
    logger.info("its tokens equal the original's, and its logits differ by %.1g of their size", gap)
    logger.info("wrote %s, which translates %s to %s", out / "model.pt", source_lang, target_lang)


def _write_counts(vocabularies: Vocabularies) -> None:
    """Store the order of frequency as the dictionaries' counts, since the ids may have another."""
    vocabularies.complete_counts()
    source_file, target_file = vocabularies.files
    vocabularies.source_dictionary.save(str(source_file))
    vocabularies.target_dictionary.save(str(target_file))


@single_precision()
def _build_teacher(
    translator: EncoderDecoder, sides: Sides, vocabularies: Vocabularies, out: Path
) -> tuple[DictConfig, SpecialTokensTransformer]:
    """Return the settings and the frozen fairseq model that equal the translator."""
    flags = ["--task", "translation", "--arch", ARCHITECTURE]
    flags += fairseq_flags(translator.model)
    flags += ["--source-lang", vocabularies.source_lang, "--target-lang", vocabularies.target_lang]
    for name, symbols in asdict(_find_special_tokens(translator, sides)).items():
        flags.append(f"{flag_of(name)}={symbols}")
    cfg = training_config(out, flags)

    teacher = models.build_model(cfg.model, vocabularies)
    teacher.eval().requires_grad_(requires_grad=False)
    for name, weight in to_fairseq(translator.model, sides.source.ids, sides.target.ids).items():
        teacher.get_parameter(name).copy_(weight)
    teacher.upgrade_state_dict(teacher.state_dict())  # It repairs the encoder of fairseq 0.12.2.
    return cfg, teacher


def _find_special_tokens(translator: EncoderDecoder, sides: Sides) -> SpecialTokens:
    """Return the special tokens around each source, and those that each target starts from."""
    empty_source = translator.empty_source
    eos = translator.tokenizer.eos_token_id
    if empty_source.count(eos) != 1:
        raise _conversion_error(translator, "it does not end a source with one end-of-sentence")
    end = empty_source.index(eos)
    return SpecialTokens(
        source_start=sides.source.join_symbols(empty_source[:end]),
        source_end=sides.source.join_symbols(empty_source[end + 1 :]),
        target_start=sides.target.join_symbols(translator.start_tokens),
    )


def _penalise_markers(
    teacher: SpecialTokensTransformer, tokenizer: HfTokenizer, target: Side
) -> None:
    """Keep the teacher from writing tokens that are no text, or that the original lacks."""
    marker_ids = torch.tensor([NO_ID, *marker_tokens(tokenizer)])
    is_marker = torch.isin(target.ids, marker_ids)
    is_marker[[EOS, UNK]] = False
    teacher.decoder.output_projection.bias[is_marker] -= _MARKER_PENALTY


def _conversion_error(translator: EncoderDecoder, reason: str) -> InputError:
    return InputError(f"'{translator.name}' cannot be converted: {reason}; {BY_TEXT}")


def _encoder_ids(teacher: SpecialTokensTransformer, source: list[int], side: Side) -> Tensor:
    """Return the [1, time] ids, in the original's vocabulary, that the teacher's encoder reads."""
    with_special_tokens = add_special_tokens(teacher.encoder, torch.tensor([source]))
    return side.ids[with_special_tokens]


def _trial_texts(original: HfTokenizer, ours: Tokenizer, source: Side) -> list[str]:
    """Return some sentences, the tokens that were added to the model, and texts of its subwords."""
    markers = marker_tokens(original)
    texts = list(_SENTENCES)
    for token, own_id in original.get_added_vocab().items():
        if own_id not in markers:
            texts.append(token)

    subwords = []
    for subword, own_id in zip(ours.source, source.ids.tolist(), strict=True):
        if own_id != NO_ID and own_id not in markers:
            subwords.append(subword)
    generator = random.Random(0)
    for _ in range(_MADE_UP_TEXTS):
        texts.append(ours.join(generator.choices(subwords, k=_SUBWORDS_PER_TEXT)))

    # The original would take text that spells a special token for that token.
    special_tokens = original.all_special_tokens

    def spells_special_token(text: str) -> bool:
        return any(token in text for token in special_tokens)

    cleaned = [clean_line(text) for text in texts]
    return [text for text in cleaned if not spells_special_token(text)]


def _check_tokens(
    translator: EncoderDecoder,
    teacher: SpecialTokensTransformer,
    sides: Sides,
    vocabularies: Vocabularies,
) -> list[list[int]]:
    """Refuse a model whose tokenizer cuts or joins text otherwise than ours does.

    Returns:
        The sources that were tried, in our indices.
    """
    original = translator.tokenizer
    source_tokenizer = vocabularies.tokenizer()
    target_tokenizer = vocabularies.target_tokenizer()
    sources = []
    for text in _trial_texts(original, source_tokenizer, sides.source):
        source = source_tokenizer.encode(source_tokenizer.cut(text))
        target = target_tokenizer.encode(target_tokenizer.cut(text))
        our_source_ids = _encoder_ids(teacher, source, sides.source)[0].tolist()
        our_target_ids = sides.target.ids[target[:-1]].tolist()  # Without end-of-sentence.
        target_ids = original(text_target=text, add_special_tokens=False)["input_ids"]
        if our_source_ids != translator.tokenize(text) or our_target_ids != target_ids:
            raise _conversion_error(translator, f"its tokenizer cuts {text!r} in another way")
        can_be_joined = text == _PLAIN_SENTENCE and UNK not in target
        if can_be_joined and source_tokenizer.text(target) != original.decode(target_ids):
            raise _conversion_error(translator, f"its tokenizer joins {text!r} in another way")
        sources.append(source)
    return sources


@torch.no_grad()
def _check_logits(
    translator: EncoderDecoder,
    teacher: SpecialTokensTransformer,
    sides: Sides,
    sources: list[list[int]],
) -> float:
    """Refuse a teacher whose logits differ from the original's, and return the largest difference.

    Ours, in a padded batch and alone, are held against those of `transformers` for each pair alone.
    """
    longest = min(teacher.max_positions())
    sources = [source[-longest:] for source in sources]
    targets = [_make_up_target(source, sides.target) for source in reversed(sources)]
    is_known = sides.target.ids != NO_ID
    known_ids = sides.target.ids[is_known]

    batch_logits = _teacher_logits(teacher, sources, targets)
    gaps = []
    for source, target, padded_logits in zip(sources, targets, batch_logits, strict=True):
        input_ids = _encoder_ids(teacher, source, sides.source)
        # The start tokens take the place of our first token, which is end-of-sentence.
        decoder_ids = translator.start_tokens + sides.target.ids[target[1:]].tolist()
        output = translator.model(
            input_ids=input_ids, decoder_input_ids=torch.tensor([decoder_ids])
        )
        expected = output.logits[0][-len(target) :, known_ids]

        in_batch = padded_logits[: len(target)]
        alone = _teacher_logits(teacher, [source], [target])[0]
        gaps.append(relative_difference(in_batch[:, is_known], expected))
        gaps.append(relative_difference(alone[:, is_known], expected))

    gap = float(torch.tensor(gaps).max())  # Unlike Python's `max`, it keeps a NaN.
    if math.isnan(gap) or gap > _LOGIT_TOLERANCE:
        reason = f"its logits differ from fairseq's by {gap:.1g} of their size"
        raise _conversion_error(translator, reason)
    return gap


def _make_up_target(source: list[int], target: Side) -> list[int]:
    """Make a decoder's input of a source's indices, kept within the target's dictionary."""
    last_index = len(target.dictionary) - 1
    tokens = torch.tensor(source).clamp(min=UNK, max=last_index)
    tokens[0] = EOS
    return tokens.tolist()


def _teacher_logits(
    teacher: SpecialTokensTransformer, sources: list[list[int]], targets: list[list[int]]
) -> Tensor:
    """Return [batch, time, target dictionary] logits, for rows that are padded as fairseq does."""
    source_rows = [torch.tensor(source) for source in sources]
    target_rows = [torch.tensor(target) for target in targets]
    padded_sources = data_utils.collate_tokens(source_rows, PAD, left_pad=True)
    padded_targets = data_utils.collate_tokens(target_rows, PAD, left_pad=False)
    logits, _ = teacher(padded_sources, None, padded_targets)
    return logits
