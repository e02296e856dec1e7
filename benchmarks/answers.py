"""Answering prompts greedily, against `generate` of transformers on batches of like length."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import torch
from harness import make_parser, print_table, time_jobs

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


def parse_arguments() -> Namespace:
    parser = make_parser(__doc__, rounds=1)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--length", type=int, default=200)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 64], help="the peer's")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    network, tokenizer = load_pretrained(args.model)
    template = Template.from_network(network, tokenizer)
    model = HuggingFaceModel(network).to(args.device)
    conversations = read_conversations(args.prompts)
    prompts = [template.encode(conversation).prompt for conversation in conversations]
    prompts.sort(key=len)
    answers: dict[str, list[str]] = {}

    def answer_with_ours() -> None:
        stops = Stops(args.length, template.ends)
        outputs = generate_all(model, [Prompt(tokens) for tokens in prompts], GREEDY, stops)
        answers["ours"] = [template.decode_answer(output.tokens.tolist()) for output in outputs]

    @torch.inference_mode()
    def answer_with_transformers(name: str, batch_size: int) -> None:
        answers[name] = []
        for start in range(0, len(prompts), batch_size):
            batch = prompts[start : start + batch_size]
            tokens = padded(batch, NO_TOKEN, left=True).to(args.device)
            outputs = network.generate(
                tokens.clamp(min=0),
                attention_mask=(tokens != NO_TOKEN).long(),
                max_new_tokens=args.length,
                do_sample=False,
                eos_token_id=list(template.ends),
                pad_token_id=template.ends[0],
            )
            new_tokens = outputs[:, tokens.size(1) :]
            answers[name] += [template.decode_answer(row) for row in new_tokens.tolist()]

    jobs = {"ours": answer_with_ours}
    for batch_size in args.batch_sizes:
        name = f"generate, {batch_size} a batch"
        jobs[name] = partial(answer_with_transformers, name, batch_size)
    costs = time_jobs(jobs, args.device, args.rounds)

    table = []
    for name, cost in costs.items():
        pairs = zip(answers[name], answers["ours"], strict=True)
        same = sum(theirs == ours for theirs, ours in pairs)
        table.append(
            {
                "form": name,
                "seconds": cost.seconds,
                "its time / ours": cost.seconds / costs["ours"].seconds,
                "same answers": f"{same} of {len(prompts)}",
            }
        )
    print_table(table, args.device)


if __name__ == "__main__":
    main()
