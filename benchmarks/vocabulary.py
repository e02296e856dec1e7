"""What trimming loses: the tokens of held-out text that a smaller vocabulary lacks.

Any multilingual Hugging Face model serves, since only its tokenizer and its embeddings are used.
"""

import argparse
from itertools import chain, islice
from pathlib import Path

import torch
import transformers
from harness import report

from fairseq_ext.files.text import read_lines
from fairseq_ext.nat.teacher.trimming import SIZE, choose_tokens

arguments = argparse.ArgumentParser(description=__doc__)
arguments.add_argument("model")
arguments.add_argument("--text", type=Path, nargs="+", required=True, help="a file a language")
arguments.add_argument("--held-out", type=Path, nargs="+", required=True, help="a column each")
arguments.add_argument("--lines", type=int, nargs="+", default=[3000, 30000], help="of each text")
arguments.add_argument("--vocab-size", type=int, default=SIZE)
args = arguments.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
embeddings = transformers.AutoModel.from_pretrained(args.model).get_input_embeddings().weight.data


def tokens(file: Path, count: int | None = None) -> torch.Tensor:
    rows = tokenizer([*islice(read_lines(file), count)], add_special_tokens=False)["input_ids"]
    return torch.tensor([*chain.from_iterable(rows)])


held_out = {f"% of {f.parent.name}/{f.name}": tokens(f) for f in args.held_out}
table = []
for count in args.lines:
    used = torch.zeros(len(embeddings), dtype=torch.bool)
    used[torch.cat([tokens(file, count) for file in args.text])] = True
    for name, size in ("the text's own", 0), ("and those most like them", args.vocab_size):
        kept = choose_tokens(embeddings, used, size)
        lost = {k: 100 * float((~torch.isin(x, kept)).float().mean()) for k, x in held_out.items()}
        table.append({"lines": count, "tokens": name, f"kept of {len(used)}": len(kept), **lost})
report(table)
