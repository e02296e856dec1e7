"""Join the pieces of a sentencepiece model with byte fallback. fairseq prints `caf<0xC3><0xA9>`."""

from functools import wraps
from typing import Any

from fairseq.data import data_utils
from fairseq.data.encoders.sentencepiece_bpe import SentencepieceBPE

from fairseq_ext.tokenization.joining import spell_bytes


def apply() -> bool:
    stock_process = data_utils.post_process
    stock_decode = SentencepieceBPE.decode

    @wraps(stock_process)
    def post_process(sentence: str, symbol: str | None) -> str:
        return stock_process(
            spell_bytes(sentence) if symbol == "sentencepiece" else sentence, symbol
        )

    @wraps(stock_decode)
    def decode(self: Any, x: str) -> str:
        return stock_decode(self, spell_bytes(x))

    data_utils.post_process = post_process
    SentencepieceBPE.decode = decode
    return True
