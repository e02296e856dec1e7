"""Join the subwords of a sentencepiece model with byte fallback.

fairseq prints `caf<0xC3><0xA9>` for `café`.
"""

from functools import wraps

from fairseq.data import data_utils
from fairseq.data.encoders.sentencepiece_bpe import SentencepieceBPE

from fairseq_ext.tokenization.joining import decode_bytes


def apply() -> bool:
    stock_process = data_utils.post_process
    stock_decode = SentencepieceBPE.decode

    @wraps(stock_process)
    def post_process(sentence: str, symbol: str | None) -> str:
        if symbol == "sentencepiece":
            sentence = decode_bytes(sentence)
        return stock_process(sentence, symbol)

    @wraps(stock_decode)
    def decode(self: SentencepieceBPE, x: str) -> str:
        return stock_decode(self, decode_bytes(x))

    data_utils.post_process = post_process
    SentencepieceBPE.decode = decode
    return True
