"""One sequence-level update, forward and backward, against stepping under autograd."""

from types import SimpleNamespace

import torch
from harness import parser, race, report

from fairseq_ext import ops

# isort: split
from fairseq import criterions, models, options
from fairseq.data import Dictionary
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

PREFIX, LENGTH = 50, 100

arguments = parser(__doc__, rounds=3)
for name, default in (("layers", 4), ("width", 256), ("words", 33280), ("prefixes", 10)):
    arguments.add_argument(f"--{name}", type=int, default=default)
args = arguments.parse_args()

flags = f"""data --task language_modeling --arch transformer_lm --dropout 0
    --decoder-layers {args.layers} --decoder-embed-dim {args.width} --decoder-attention-heads 4
    --decoder-ffn-embed-dim {4 * args.width} --decoder-input-dim {args.width}
    --decoder-output-dim {args.width} --share-decoder-input-output-embed
    --criterion unlikelihood_seq --ul-seq-rate 1"""
cfg = convert_namespace_to_omegaconf(
    options.parse_args_and_arch(options.get_training_parser(), flags.split())
)
dictionary = Dictionary()
for number in range(len(dictionary), args.words):
    dictionary.add_symbol(str(number))
task = SimpleNamespace(source_dictionary=dictionary, target_dictionary=dictionary)
torch.manual_seed(0)
model = models.build_model(cfg.model, task).to(args.device)
criterion = criterions.build_criterion(cfg.criterion, task)
prefixes = torch.randint(4, args.words, (args.prefixes, PREFIX), device=args.device)


def ours() -> float:
    sample = {"net_input": {"src_tokens": prefixes}, "target": prefixes, "ntokens": 0}
    loss = criterion(model, sample)[0]
    loss.backward()
    return loss.item()


def stepping() -> float:
    """It has fairseq's cache, and skips the output layer within the prefix."""
    cache, tokens, chosen = {}, prefixes, []
    for end in range(1, PREFIX):
        model.decoder.extract_features(tokens[:, :end], None, incremental_state=cache)
    for _ in range(LENGTH):
        best = (
            model.decoder(tokens, incremental_state=cache)[0][:, -1].log_softmax(dim=1).max(dim=1)
        )
        tokens = torch.cat([tokens, best.indices[:, None]], dim=1)
        chosen.append(best.values)
    repeats = torch.stack(chosen, dim=1)[ops.repeat_mask(tokens[:, PREFIX:])]
    loss = -(-repeats.expm1()).clamp(min=1e-20).log().sum()
    loss.backward()
    return loss.item()


print(f"losses: ours {ours():.2f}, stepping {stepping():.2f}")
found = race({"ours": ours, "stepping under autograd": stepping}, args.device, args.rounds)
table = [
    {"form": name, "seconds": seconds, "its time / ours": seconds / found["ours"][0], "MB": peak}
    for name, (seconds, peak) in found.items()
]
report(table, args.device)
