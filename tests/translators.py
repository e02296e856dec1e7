"""Tiny random Hugging Face translators of each family, with tokenizers of their real kinds."""

import io
import json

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
    for subject in ("We", "The fox", "A bird")
    for rest in ("sang", "met the owl", "walked home", "listened")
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


def _pieces(lines, kind="unigram", path=None):
    """Those of a sentencepiece model that is learnt on the lines, with their scores."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=(model := io.BytesIO()),
        model_type=kind,
        vocab_size=90,
        hard_vocab_limit=False,
        character_coverage=1.0,
        minloglevel=2,
    )
    if path:
        path.write_bytes(model.getvalue())
    model = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [(model.id_to_piece(i), model.get_score(i)) for i in range(3, len(model))]


def _vocabulary(path, symbols):
    path.write_text(json.dumps({s: i for i, s in enumerate(dict.fromkeys(symbols))}))
    return str(path)


def _marian(folder, family, spare):
    files = [folder / "source.spm", folder / "target.spm"]
    source, target = (
        [piece for piece, _ in _pieces(lines, path=file)]
        for lines, file in zip((ENGLISH, GERMAN), files, strict=True)
    )
    codes = [">>fra<<", ">>deu<<"] * (family == "marian-to-many")
    settings = {"source_lang": "en", "target_lang": "mul" if codes else "de"}
    if family == "marian-separate":
        symbols = ["</s>", "<unk>", "<pad>"]
        own = _vocabulary(folder / "target_vocab.json", [*symbols, *target])
        settings |= {"separate_vocabs": True, "target_vocab_file": own}
        symbols += source
    else:
        symbols = ["</s>", "<unk>", *codes, *sorted({*source, *target}), *spare, "<pad>"]
    vocabulary = _vocabulary(folder / "vocab.json", symbols)
    return transformers.MarianTokenizer(*map(str, files), vocabulary, **settings)


def _merges(learner, special):
    learner.train_from_iterator(
        ENGLISH + GERMAN, 330, 1, special_tokens=special, show_progress=False
    )
    model = json.loads(learner.to_str())["model"]
    return {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}


def tokenizer_of(family, folder, spare=()):
    """A Marian's or an M2M100's vocabulary also gets the `spare` symbols."""
    both = ENGLISH + GERMAN
    if family.startswith("marian"):
        return _marian(folder, family, spare)
    if family == "m2m100":
        pieces = [piece for piece, _ in _pieces(both, "bpe", folder / "sentencepiece.bpe.model")]
        vocabulary = _vocabulary(folder / "vocab.json", [*_SPECIAL, *pieces[::-1], *spare])
        return transformers.M2M100Tokenizer(vocabulary, str(folder / "sentencepiece.bpe.model"))
    if family == "nllb":
        return transformers.NllbTokenizer(**_merges(SentencePieceBPETokenizer(), _SPECIAL))
    if family == "bart":
        return transformers.BartTokenizer(**_merges(ByteLevelBPETokenizer(), [*_SPECIAL, "<mask>"]))
    if family == "t5":
        vocabulary = [(symbol, 0.0) for symbol in ("<pad>", "</s>", "<unk>")] + _pieces(both)
        return transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0)
    kind = transformers.MBartTokenizer if family == "mbart" else transformers.MBart50Tokenizer
    special = _SPECIAL if family == "mbart" else ["<unk>", "<s>", "</s>"]
    return kind(vocab=[(symbol, 0.0) for symbol in special] + _pieces(both))


def _config(family, tokenizer, changes):
    pad = tokenizer.pad_token_id
    eos = tokenizer.eos_token_id
    size = max(tokenizer.get_vocab().values()) + 1
    ids = {"vocab_size": size, "pad_token_id": pad, "eos_token_id": eos}
    if family == "t5":
        tasks = {f"translation_en_to_{x}": {"prefix": f"{x}: "} for x in ("de", "fr")}
        shape = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        return transformers.T5Config(
            **ids, **shape, decoder_start_token_id=pad, task_specific_params=tasks
        )
    shape = {"d_model": 16, "max_position_embeddings": 64, "init_std": 0.3, "scale_embedding": True}
    for side in ("encoder", "decoder"):
        shape |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
    own = {"decoder_start_token_id": eos, "forced_eos_token_id": None}
    if family.startswith("marian"):
        kind = transformers.MarianConfig
        own |= {"decoder_start_token_id": pad, "activation_function": "swish"}
        if family == "marian-separate":
            own["share_encoder_decoder_embeddings"] = False
            own["decoder_vocab_size"] = len(tokenizer.target_encoder)
    elif family == "bart":
        kind = transformers.BartConfig
        own["scale_embedding"] = False
    elif family.startswith("mbart"):
        kind = transformers.MBartConfig
    else:
        kind = transformers.M2M100Config
        ids["vocab_size"] = size + 108 * (family == "m2m100")
    return kind(**ids | shape | own | changes)


def save_translator(family, folder, spare=(), **changes):
    """Its biases and norms are random too, so that a weight in a wrong place shows."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = tokenizer_of(family, folder, spare)
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(_config(family, tokenizer, changes))
    for weight in (weight for weight in model.parameters() if weight.dim() == 1):
        weight.data += 0.1 * torch.randn_like(weight)
    for name, weight in model.named_parameters():  # Or else it would only repeat its last token.
        weight.data *= 3 if "encoder_attn.out_proj.weight" in name else 1
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_(std=0.3)[0, tokenizer.eos_token_id] = 1.5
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
