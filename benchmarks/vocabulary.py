"""What trimming loses: the tokens of held-out text that a smaller vocabulary lacks.

Any multilingual Hugging Face model serves, since only its tokenizer and its embeddings are used.
"""

from argparse import ArgumentParser, Namespace
from itertools import chain, islice
from pathlib import Path

import torch
from harness import print_table
from torch import Tensor
from transformers import AutoModel, AutoTokenizer, PreTrainedTokenizerBase

from fairseq_ext.files.text import read_lines
from fairseq_ext.nat.teacher.trimming import TRIMMED_SIZE, choose_tokens


def parse_arguments() -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, nargs="+", required=True, help="a file a language")
    parser.add_argument("--held-out", type=Path, nargs="+", required=True, help="a column each")
    parser.add_argument("--lines", type=int, nargs="+", default=[3000, 30000], help="of each text")
    parser.add_argument("--vocab-size", type=int, default=TRIMMED_SIZE)
    return parser.parse_args()


def read_tokens(tokenizer: PreTrainedTokenizerBase, file: Path, limit: int | None = None) -> Tensor:
    """Tokenize a file, or its first `limit` lines, into one flat tensor."""
    lines = list(islice(read_lines(file), limit))
    rows = tokenizer(lines, add_special_tokens=False)["input_ids"]
    return torch.tensor(list(chain.from_iterable(rows)))


def percent_lost(tokens: Tensor, kept: Tensor) -> float:
    is_lost = ~torch.isin(tokens, kept)
    return 100 * is_lost.float().mean().item()


def main() -> None:
    args = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    embeddings = AutoModel.from_pretrained(args.model).get_input_embeddings().weight.data
    held_out = {file: read_tokens(tokenizer, file) for file in args.held_out}
    vocabulary_sizes = {"the text's own": 0, "and those most like them": args.vocab_size}

    table = []
    for line_count in args.lines:
        is_used = torch.zeros(len(embeddings), dtype=torch.bool)
        for file in args.text:
            is_used[read_tokens(tokenizer, file, line_count)] = True
        for name, size in vocabulary_sizes.items():
            kept = choose_tokens(embeddings, is_used, size)
            row = {"lines": line_count, "tokens": name, f"kept of {len(embeddings)}": len(kept)}
            for file, tokens in held_out.items():
                row[f"% of {file.parent.name}/{file.name}"] = percent_lost(tokens, kept)
            table.append(row)
    print_table(table)


if __name__ == "__main__":
    main()
