"""The shape of a student that can start from a given teacher, and how long and fast to train it."""

import math
from typing import NamedTuple

from fairseq_ext.nat.teacher.model import Teacher

_ENCODER_LAYERS = 6
_DECODER_LAYERS = 2
_MOST_UNITS = 2048
_ADDITIONS = "--nat-rich-inputs --nat-no-self-mask --nat-shortlist --nat-spare-copies 0.5"
_SMALL_WIDTH = 256
_SMALL_RATE = 2e-3
_CPU_TOKENS = 2048
_GPU_TOKENS = 8192
_FEWEST_EPOCHS = 2
_EPOCHS_WITHOUT_DROPOUT = 4


def student_flags(teacher: Teacher) -> list[str]:
    """For `fairseq-train`. The widths stay the teacher's, so that its weights can be copied."""
    cfg = teacher.cfg
    encoder = teacher.cfg.encoder
    decoder = teacher.cfg.decoder
    units = min(decoder.ffn_embed_dim, 2 * decoder.embed_dim, _MOST_UNITS)
    flags = f"""
        --arch nat_fertility {_ADDITIONS} --activation-fn {cfg.activation_fn}
        --encoder-layers {min(encoder.layers, _ENCODER_LAYERS)}
        --encoder-embed-dim {encoder.embed_dim} --encoder-attention-heads {encoder.attention_heads}
        --encoder-ffn-embed-dim {min(encoder.ffn_embed_dim, _MOST_UNITS)}
        --decoder-layers {min(decoder.layers, _DECODER_LAYERS)}
        --decoder-embed-dim {decoder.embed_dim} --decoder-attention-heads {decoder.attention_heads}
        --decoder-ffn-embed-dim {units} --max-source-positions {teacher.max_positions()[0]}
    """.split()
    switches = {
        "--encoder-normalize-before": encoder.normalize_before,
        "--decoder-normalize-before": decoder.normalize_before,
        "--encoder-learned-pos": encoder.learned_pos,
        "--no-scale-embedding": cfg.no_scale_embedding,
        "--no-token-positional-embeddings": cfg.no_token_positional_embeddings,
        "--layernorm-embedding": cfg.layernorm_embedding,
        "--nat-separate-embeddings": not cfg.share_all_embeddings,
    }
    return flags + [flag for flag, is_on in switches.items() if is_on]


def peak_rate(teacher: Teacher | None) -> float:
    """A wider model needs a lower one, and so does a model that normalises after each block."""
    if teacher is None:
        return _SMALL_RATE
    encoder = teacher.cfg.encoder
    rate = _SMALL_RATE * min(_SMALL_WIDTH / encoder.embed_dim, 1)
    return rate if encoder.normalize_before else rate / 2


class Schedule(NamedTuple):
    updates: int
    max_tokens: int
    dropout: float

    @classmethod
    def of(cls, tokens: int, gpus: int, updates: int | None) -> "Schedule":
        """For a text with so many target tokens. More text gets more updates, but fewer epochs."""
        size = _GPU_TOKENS if gpus else _CPU_TOKENS
        an_epoch = tokens / (size * max(gpus, 1))
        usual = max(3 * math.sqrt(tokens), _FEWEST_EPOCHS * an_epoch)
        updates = updates or 100 * math.ceil(usual / 100)
        return cls(updates, size, 0.1 if updates > _EPOCHS_WITHOUT_DROPOUT * an_epoch else 0.0)
