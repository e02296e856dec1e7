"""Answering prompts greedily, against `generate` of transformers on batches of like length."""

from functools import partial
from pathlib import Path

import torch
from harness import parser, race, report

from fairseq_ext.chat_logs.conversations import read_conversations
from fairseq_ext.generate.generation import generate_all
from fairseq_ext.generate.loop import Stops
from fairseq_ext.generate.rules import GREEDY
from fairseq_ext.hf.causal.template import Template
from fairseq_ext.hf.pretrained import load_pretrained
from fairseq_ext.models.hugging_face import HuggingFaceModel
from fairseq_ext.models.protocol import Prompt
from fairseq_ext.ops import NO_TOKEN
from fairseq_ext.ops.padding import padded

arguments = parser(__doc__, rounds=1)
arguments.add_argument("model")
arguments.add_argument("prompts", type=Path)
arguments.add_argument("--length", type=int, default=200)
arguments.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 64], help="the peer's")
args = arguments.parse_args()

network, tokenizer = load_pretrained(args.model)
template = Template.of(network, tokenizer)
model = HuggingFaceModel(network).to(args.device)
prompts = sorted((template.encode(one).prompt for one in read_conversations(args.prompts)), key=len)
texts: dict[str, list[str]] = {}


def ours() -> None:
    found = generate_all(model, [*map(Prompt, prompts)], GREEDY, Stops(args.length, template.ends))
    texts["ours"] = [template.text(one.tokens.tolist()) for one in found]


@torch.inference_mode()
def theirs(name: str, size: int) -> None:
    texts[name] = []
    for start in range(0, len(prompts), size):
        given = padded(prompts[start : start + size], NO_TOKEN, left=True).to(args.device)
        found = network.generate(
            given.clamp(min=0),
            attention_mask=(given >= 0).long(),
            max_new_tokens=args.length,
            do_sample=False,
            eos_token_id=list(template.ends),
            pad_token_id=template.ends[0],
        )
        texts[name] += map(template.text, found[:, given.size(1) :].tolist())


peers = {f"generate, {size} a batch": size for size in args.batch_sizes}
jobs = {"ours": ours} | {name: partial(theirs, name, size) for name, size in peers.items()}
times = race(jobs, args.device, args.rounds)
table = [
    {
        "form": name,
        "seconds": seconds,
        "its time / ours": seconds / times["ours"][0],
        "same answers": f"{sum(map(str.__eq__, texts[name], texts['ours']))} of {len(prompts)}",
    }
    for name, (seconds, _) in times.items()
]
report(table, args.device)
