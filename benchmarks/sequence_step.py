"""One sequence-level update, forward and backward, against stepping under autograd."""

import torch
from harness import parser, race, report

from fairseq_ext import ops
from fairseq_ext.checkpoints.untrained import untrained
from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.gpu.guard import fast_paths

PREFIX = 50
LENGTH = 100

arguments = parser(__doc__, rounds=3)
SIZES = {"layers": 4, "width": 256, "heads": 4, "words": 33280, "prefixes": 10}
for name, default in SIZES.items():
    arguments.add_argument(f"--{name}", type=int, default=default)
arguments.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
args = arguments.parse_args()

flags = f"""--task language_modeling --arch transformer_lm --dropout 0
    --decoder-layers {args.layers} --decoder-embed-dim {args.width}
    --decoder-attention-heads {args.heads}
    --decoder-ffn-embed-dim {4 * args.width} --decoder-input-dim {args.width}
    --decoder-output-dim {args.width} --share-decoder-input-output-embed
    --criterion unlikelihood_seq --ul-seq-rate 1"""
torch.manual_seed(0)
model, criterion = untrained(flags, args.words)
model.to(args.device, getattr(torch, args.dtype))
prefixes = torch.randint(4, args.words, (args.prefixes, PREFIX), device=args.device)


def ours() -> float:
    sample = {"net_input": {"src_tokens": prefixes}, "target": prefixes, "ntokens": 0}
    loss = criterion(model, sample)[0]
    loss.backward()
    return loss.item()


def plain() -> float:
    with fast_paths(False):
        return ours()


@without_cudnn_attention()
def stepping() -> float:
    """It has fairseq's cache, and skips the output layer within the prefix."""
    cache = {}
    tokens = prefixes
    chosen = []
    for end in range(1, PREFIX):
        model.decoder.extract_features(tokens[:, :end], None, incremental_state=cache)
    for _ in range(LENGTH):
        scores = model.decoder(tokens, incremental_state=cache)[0][:, -1]
        best = scores.log_softmax(dim=1, dtype=torch.float32).max(dim=1)
        tokens = torch.cat([tokens, best.indices[:, None]], dim=1)
        chosen.append(best.values)
    repeats = torch.stack(chosen, dim=1)[ops.repeat_mask(tokens[:, PREFIX:])]
    loss = -(-repeats.expm1()).clamp(min=1e-20).log().sum()
    loss.backward()
    return loss.item()


print(f"losses: ours {ours():.2f}, stepping {stepping():.2f}")
jobs = {"ours": ours, "stepping under autograd": stepping}
if args.device != "cpu":
    jobs["ours, --plain-gpu"] = plain
found = race(jobs, args.device, args.rounds)
table = [
    {"form": name, "ms": 1000 * seconds, "its time / ours": seconds / found["ours"][0], "MB": peak}
    for name, (seconds, peak) in found.items()
]
report(table, args.device)
