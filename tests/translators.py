"""Tiny random Hugging Face translators of each family, with tokenizers of their real kinds."""

import io
import json
from itertools import product

import sentencepiece
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer, SentencePieceBPETokenizer

ENGLISH = [
    "The fox met the owl by the old mill.",
    "A small bird sang 12 songs, and the council listened again.",
    "It's late, isn't it?",
    "Who saw the green boat on the river today?",
    "Nobody knows.",
    "We walked home through the quiet town before the rain came down.",
]
GERMAN = [
    "Der Fuchs traf die Eule an der alten Mühle.",
    "Ein kleiner Vogel sang 12 Lieder, und der Rat hörte wieder zu.",
    "Es ist spät, nicht wahr?",
    "Wer sah heute das grüne Boot auf dem Fluss?",
    "Niemand weiß es.",
    "Wir gingen durch die stille Stadt nach Hause, bevor der Regen kam.",
]
SHORT = [
    f"{subject} {rest}."
    for subject, rest in product(
        ("We", "The fox", "A bird"), ("sang", "met the owl", "walked home", "listened")
    )
]
FAMILIES = {
    "marian": [],
    "marian-to-many": ["-t", "de"],
    "marian-separate": [],
    "m2m100": ["-s", "en", "-t", "de"],
    "nllb": ["-s", "en", "-t", "de"],
    "bart": ["-s", "en", "-t", "de"],
    "mbart": ["-s", "en", "-t", "de"],
    "mbart50": ["-s", "en", "-t", "de"],
}
"""Each with the flags that set it to English and German."""
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
_M2M100_EXTRA_TOKENS = 108  # Its 100 languages and 8 made-up words, which its vocabulary lacks.


def _learn_subwords(lines, kind="unigram", path=None):
    """Learn a sentencepiece model on the lines, and return the score of each of its subwords."""
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=written,
        model_type=kind,
        vocab_size=90,
        hard_vocab_limit=False,
        character_coverage=1.0,
        minloglevel=2,
    )
    if path:
        path.write_bytes(written.getvalue())
    model = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
    first_subword = 3  # Before it are <unk>, <s> and </s>.
    return {model.id_to_piece(i): model.get_score(i) for i in range(first_subword, len(model))}


def _learn_merges(learner, special):
    """Return the `vocab` and `merges` of a BPE tokenizer that is learnt on both languages."""
    learner.train_from_iterator(
        ENGLISH + GERMAN,
        vocab_size=330,
        min_frequency=1,
        special_tokens=special,
        show_progress=False,
    )
    model = json.loads(learner.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(pair) for pair in model["merges"]]}


def _unigram_vocabulary(special):
    scores = dict.fromkeys(special, 0.0) | _learn_subwords(ENGLISH + GERMAN)
    return list(scores.items())


def _write_vocabulary(path, symbols):
    distinct = dict.fromkeys(symbols)
    path.write_text(json.dumps({symbol: index for index, symbol in enumerate(distinct)}))
    return str(path)


def _marian_tokenizer(folder, family, spare):
    source_model = folder / "source.spm"
    target_model = folder / "target.spm"
    source = list(_learn_subwords(ENGLISH, path=source_model))
    target = list(_learn_subwords(GERMAN, path=target_model))
    settings = {"source_lang": "en", "target_lang": "de"}
    codes = []
    if family == "marian-to-many":
        settings["target_lang"] = "mul"
        codes = [">>fra<<", ">>deu<<"]
    if family == "marian-separate":
        special = ["</s>", "<unk>", "<pad>"]
        target_file = _write_vocabulary(folder / "target_vocab.json", special + target)
        settings |= {"separate_vocabs": True, "target_vocab_file": target_file}
        symbols = special + source
    else:
        symbols = ["</s>", "<unk>", *codes, *sorted(set(source + target)), *spare, "<pad>"]
    vocabulary = _write_vocabulary(folder / "vocab.json", symbols)
    return transformers.MarianTokenizer(
        str(source_model), str(target_model), vocabulary, **settings
    )


def _m2m100_tokenizer(folder, spare):
    model = folder / "sentencepiece.bpe.model"
    subwords = _learn_subwords(ENGLISH + GERMAN, "bpe", model)
    vocabulary = _write_vocabulary(folder / "vocab.json", [*_SPECIAL, *reversed(subwords), *spare])
    return transformers.M2M100Tokenizer(vocabulary, str(model))


def _mbart_tokenizer(family):
    if family == "mbart":
        return transformers.MBartTokenizer(vocab=_unigram_vocabulary(_SPECIAL))
    return transformers.MBart50Tokenizer(vocab=_unigram_vocabulary(["<unk>", "<s>", "</s>"]))


def tokenizer_of(family, folder, spare=()):
    """Make a family's tokenizer. That of a Marian or an M2M100 also gets the `spare` symbols."""
    if family.startswith("marian"):
        return _marian_tokenizer(folder, family, spare)
    if family == "m2m100":
        return _m2m100_tokenizer(folder, spare)
    if family == "nllb":
        return transformers.NllbTokenizer(**_learn_merges(SentencePieceBPETokenizer(), _SPECIAL))
    if family == "bart":
        merges = _learn_merges(ByteLevelBPETokenizer(), [*_SPECIAL, "<mask>"])
        return transformers.BartTokenizer(**merges)
    if family == "t5":
        vocabulary = _unigram_vocabulary(["<pad>", "</s>", "<unk>"])
        return transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0)
    return _mbart_tokenizer(family)


def _config(family, tokenizer, changes):
    pad = tokenizer.pad_token_id
    eos = tokenizer.eos_token_id
    size = max(tokenizer.get_vocab().values()) + 1
    settings = {"vocab_size": size, "pad_token_id": pad, "eos_token_id": eos, "d_model": 16}
    if family == "t5":
        tasks = {f"translation_en_to_{lang}": {"prefix": f"{lang}: "} for lang in ("de", "fr")}
        settings |= {"d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        return transformers.T5Config(
            **settings, decoder_start_token_id=pad, task_specific_params=tasks
        )

    settings |= {"max_position_embeddings": 64, "init_std": 0.3, "scale_embedding": True}
    for side in ("encoder", "decoder"):
        settings |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
    settings |= {"decoder_start_token_id": eos, "forced_eos_token_id": None}
    if family.startswith("marian"):
        config_class = transformers.MarianConfig
        settings |= {"decoder_start_token_id": pad, "activation_function": "swish"}
        if family == "marian-separate":
            settings["share_encoder_decoder_embeddings"] = False
            settings["decoder_vocab_size"] = len(tokenizer.target_encoder)
    elif family == "bart":
        config_class = transformers.BartConfig
        settings["scale_embedding"] = False
    elif family.startswith("mbart"):
        config_class = transformers.MBartConfig
    else:
        config_class = transformers.M2M100Config
        if family == "m2m100":
            settings["vocab_size"] += _M2M100_EXTRA_TOKENS
    settings |= changes
    return config_class(**settings)


def save_translator(family, folder, spare=(), **changes):
    """Save a random translator with its tokenizer.

    Its biases and norms are random too, so that a weight in a wrong place shows.
    """
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = tokenizer_of(family, folder, spare)
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(_config(family, tokenizer, changes))
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.data += 0.1 * torch.randn_like(weight)
        if "encoder_attn.out_proj.weight" in name:  # Or else it would only repeat its last token.
            weight.data *= 3
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_(std=0.3)
        model.final_logits_bias[0, tokenizer.eos_token_id] = 1.5
    if family == "bart":
        model.generation_config.forced_bos_token_id = tokenizer.bos_token_id
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_ending(folder, bias=8):
    """Make a saved Marian end its translations, which a random one seldom does."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    model.final_logits_bias[0, model.config.eos_token_id] = bias
    model.save_pretrained(folder)
    return folder
