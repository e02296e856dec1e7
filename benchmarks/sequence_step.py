"""One sequence-level update, forward and backward, against stepping under autograd."""

from argparse import Namespace
from functools import partial

import torch
from harness import make_parser, print_table, time_jobs
from torch import Tensor, nn

from fairseq_ext import ops
from fairseq_ext.checkpoints.untrained import build_untrained
from fairseq_ext.gpu.attention import without_cudnn_attention
from fairseq_ext.gpu.guard import fast_paths

PREFIX_LENGTH = 50
CONTINUATION_LENGTH = 100
"""These two are the criterion's defaults."""
SPECIAL_TOKENS = 4


def parse_arguments() -> Namespace:
    parser = make_parser(__doc__, rounds=3)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--words", type=int, default=33280)
    parser.add_argument("--prefixes", type=int, default=10)
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
    return parser.parse_args()


def update_by_criterion(model: nn.Module, criterion: nn.Module, prefixes: Tensor) -> float:
    """Take our criterion's gradient on prefixes [batch, time], and return its loss."""
    sample = {"net_input": {"src_tokens": prefixes}, "target": prefixes, "ntokens": 0}
    loss, _, _ = criterion(model, sample)
    loss.backward()
    return loss.item()


def update_without_fast_paths(model: nn.Module, criterion: nn.Module, prefixes: Tensor) -> float:
    with fast_paths(allowed=False):
        return update_by_criterion(model, criterion, prefixes)


@without_cudnn_attention()
def update_by_stepping(model: nn.Module, prefixes: Tensor) -> float:
    """Take the same gradient by decoding under autograd, and return the loss.

    To be a fair rival it has fairseq's cache, and skips the output layer within the prefix.
    """
    cache = {}
    for end in range(1, PREFIX_LENGTH):
        model.decoder.extract_features(prefixes[:, :end], None, incremental_state=cache)

    tokens = prefixes
    chosen_log_probs = []
    for _ in range(CONTINUATION_LENGTH):
        logits, _ = model.decoder(tokens, incremental_state=cache)
        best = logits[:, -1].log_softmax(dim=1, dtype=torch.float32).max(dim=1)
        tokens = torch.cat([tokens, best.indices[:, None]], dim=1)
        chosen_log_probs.append(best.values)

    is_repeat = ops.repeat_mask(tokens[:, PREFIX_LENGTH:])
    repeat_log_probs = torch.stack(chosen_log_probs, dim=1)[is_repeat]
    other_probs = -repeat_log_probs.expm1()  # 1 - p
    loss = -other_probs.clamp(min=1e-20).log().sum()
    loss.backward()
    return loss.item()


def main() -> None:
    args = parse_arguments()
    flags = f"""--task language_modeling --arch transformer_lm --dropout 0
        --decoder-layers {args.layers} --decoder-embed-dim {args.width}
        --decoder-attention-heads {args.heads}
        --decoder-ffn-embed-dim {4 * args.width} --decoder-input-dim {args.width}
        --decoder-output-dim {args.width} --share-decoder-input-output-embed
        --criterion unlikelihood_seq --ul-seq-rate 1"""
    torch.manual_seed(0)
    model, criterion = build_untrained(flags, args.words)
    model.to(args.device, getattr(torch, args.dtype))
    shape = (args.prefixes, PREFIX_LENGTH)
    prefixes = torch.randint(SPECIAL_TOKENS, args.words, shape, device=args.device)

    ours = partial(update_by_criterion, model, criterion, prefixes)
    stepping = partial(update_by_stepping, model, prefixes)
    print(f"losses: ours {ours():.2f}, stepping {stepping():.2f}")
    jobs = {"ours": ours, "stepping under autograd": stepping}
    if args.device != "cpu":
        jobs["ours, --plain-gpu"] = partial(update_without_fast_paths, model, criterion, prefixes)
    costs = time_jobs(jobs, args.device, args.rounds)

    table = [
        {
            "form": name,
            "ms": 1000 * cost.seconds,
            "its time / ours": cost.seconds / costs["ours"].seconds,
            "MB": cost.megabytes,
        }
        for name, cost in costs.items()
    ]
    print_table(table, args.device)


if __name__ == "__main__":
    main()
