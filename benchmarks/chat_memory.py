"""The memory of a cure's training on a card, counted on a large model's shapes with a few blocks.

It builds a random Llama in bfloat16, starts the largest round of answers, and makes the largest
update. Two sizes give the cost of a block, and from that the whole model's. Without a card it runs
the card's code in the tests' simulator, and counts the bytes of the tensors that are alive.
"""

import sys
import weakref
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from fairseq import options, tasks, utils
from harness import print_table
from torch.utils._python_dispatch import TorchDispatchMode

from fairseq_ext.generate.generation import generate_all
from fairseq_ext.generate.loop import Stops
from fairseq_ext.generate.rules import GREEDY, Generated
from fairseq_ext.hf.commands import ImportHfSettings, import_hf_model
from fairseq_ext.models.protocol import Prompt
from fairseq_ext.unlikelihood.rollout import Rollout
from fairseq_ext.workflows.cure.memory import Shape
from fairseq_ext.workflows.cure.settings import CureSettings
from fairseq_ext.workflows.cure.training import Hardware, Training, plan_training

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.gpu.card import on_gpu
from tests.gpu.simulator import new_tensors

GIGABYTE = 10**9
FEW_BLOCKS = (2, 4)
"""Half of the blocks train, so these have one and two that do."""
LOOP_PERIOD = 5


def parse_arguments() -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", help="any chat model's name or folder")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--card", type=float, default=24, help="its gigabytes")
    parser.add_argument("--length", type=int, default=400, help="the most tokens of an answer")
    sizes = parser.add_argument_group("the model, by default Llama 3.1 8B")
    sizes.add_argument("--blocks", type=int, default=32)
    sizes.add_argument("--width", type=int, default=4096)
    sizes.add_argument("--inner-width", type=int, default=14336)
    sizes.add_argument("--heads", type=int, default=32)
    sizes.add_argument("--key-heads", type=int, default=8)
    sizes.add_argument("--vocabulary", type=int, default=128256)
    return parser.parse_args()


class LiveBytes(TorchDispatchMode):
    """Counts the bytes of the tensors that are made within it, for as long as they live."""

    def __init__(self) -> None:
        super().__init__()
        self.now = 0
        self.peak = 0

    def __torch_dispatch__(
        self, operation: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():  # The simulator has seen this call already.
            if operation is torch.ops.aten.bmm.default and args[1].stride(0) == 0:
                # A card reads a matrix that all rows share in place. A CPU would copy it for each.
                result = args[0].contiguous() @ args[1][0]
            else:
                result = operation(*args, **(kwargs or {}))
        for tensor in new_tensors(result, args, kwargs):
            storage = tensor.untyped_storage()
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


def make_network(args: Namespace, blocks: int, device: str) -> torch.nn.Module:
    config = transformers.LlamaConfig(
        num_hidden_layers=blocks,
        hidden_size=args.width,
        intermediate_size=args.inner_width,
        num_attention_heads=args.heads,
        num_key_value_heads=args.key_heads,
        vocab_size=args.vocabulary,
        tie_word_embeddings=False,
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def import_random_model(args: Namespace, blocks: int, folder: Path) -> Path:
    make_network(args, blocks, "cpu").save_pretrained(folder / "model")
    transformers.AutoTokenizer.from_pretrained(args.tokenizer).save_pretrained(folder / "model")
    import_hf_model(ImportHfSettings(folder / "model", out=folder / "data", train=args.prompts))
    return folder / "data"


def plan_whole_model(args: Namespace, data: Path) -> Training:
    """Return what `cure` would choose for the whole model, on one card."""
    task = tasks.setup_task(parse_training(data, ["--task", "chat", "--arch", "hf_causal_lm"]))
    folder = task.folder
    lengths = [len(folder.template.encode(one).prompt) for one in folder.conversations("train")]
    settings = CureSettings(model="", prompts=data, out=data, continuation_length=args.length)
    card = Hardware(cards=1, bf16=True, available_bytes=round(args.card * GIGABYTE))
    shape = Shape.of(make_network(args, args.blocks, "meta"))
    return plan_training(settings, card, shape, is_stored_in_half=True, prompt_lengths=lengths)


def parse_training(data: Path, flags: list[Any]) -> Namespace:
    words = [str(word) for word in (data, *flags)]
    return options.parse_args_and_arch(options.get_training_parser(), words)


def looping_rollout(prompts: torch.Tensor, length: int, width: int) -> Rollout:
    """Make answers of the greatest length that all loop, so that an update scores them all."""
    cycle = 100 + torch.arange(length, device=prompts.device) % LOOP_PERIOD
    answers = cycle.repeat(len(prompts), 1)
    text = torch.cat([prompts, answers[:, :-1]], dim=1)
    states = torch.randn(*text.shape, width, device=text.device, dtype=torch.bfloat16)
    inputs = {"src_tokens": text, "lower_states": states}
    return Rollout(prompts, Generated(answers), inputs, may_end=True)


def count_bytes(args: Namespace, data: Path, training: Training, blocks: int) -> dict[str, float]:
    """Count the gigabytes that a model of a few blocks holds, and that each kind of work adds."""
    flags = [*training.flags.words, "--lora-last-blocks", blocks // 2, "--plain-gpu"]
    with on_gpu():
        settings = parse_training(data, flags)
        task = tasks.setup_task(settings)
        model = task.build_model(settings).cuda()
        criterion = task.build_criterion(settings)
        task.load_dataset("train")
        dataset = task.dataset("train")
        longest_first = dataset.ordered_indices()[::-1].tolist()

        # The first step of decoding makes room for whole answers, so it need not go on.
        in_round = longest_first[: settings.answers_at_once]
        prompts = [Prompt(dataset.examples[number].prompt) for number in in_round]
        stops = Stops(args.length, ends=(0,), give_up=lambda answers: answers[:, 0] >= 0)
        with LiveBytes() as decoding:
            generate_all(model.decoder, prompts, GREEDY, stops, settings.decode_max_tokens)

        in_batch = longest_first[: settings.batch_size]
        batch = utils.move_to_cuda(dataset.collater([dataset[number] for number in in_batch]))
        with LiveBytes() as update:
            rollout = looping_rollout(batch["prompts"], args.length, args.width)
            criterion.rollouts.roll_out = lambda *_: rollout
            loss, _, _ = criterion(model.train(), batch)
            loss.backward()

    held = 0
    for weight in model.parameters():
        copies = 3 if weight.requires_grad else 1  # With Adam's two moments.
        held += copies * weight.nbytes
    sizes = {"weights and optimizer": held, "decoding": decoding.peak, "update": update.peak}
    return {name: size / GIGABYTE for name, size in sizes.items()}


def main() -> None:
    args = parse_arguments()
    counted = []
    for blocks in FEW_BLOCKS:
        with TemporaryDirectory() as scratch:
            data = import_random_model(args, blocks, Path(scratch))
            training = plan_whole_model(args, data)
            counted.append(count_bytes(args, data, training, blocks))

    fewer, more = counted
    steps = (args.blocks - FEW_BLOCKS[0]) / (FEW_BLOCKS[1] - FEW_BLOCKS[0])
    whole = {name: fewer[name] + steps * (more[name] - fewer[name]) for name in fewer}
    plan = training.memory
    sizes = (plan.held, plan.decoding, plan.update)
    forecast = {name: size / GIGABYTE for name, size in zip(whole, sizes, strict=True)}
    rows = {
        f"{FEW_BLOCKS[0]} blocks, counted": fewer,
        f"{FEW_BLOCKS[1]} blocks, counted": more,
        f"{args.blocks} blocks, from those": whole,
        f"{args.blocks} blocks, as cure expects": forecast,
    }
    table = []
    for name, row in rows.items():
        peak = row["weights and optimizer"] + max(row["decoding"], row["update"])
        table.append({"gigabytes of tensors": name, **row, "peak": peak})
    print_table(table)
    print(f"checkpointing: {plan.checkpoints_activations}; cache positions: {plan.cache_positions}")


if __name__ == "__main__":
    main()
