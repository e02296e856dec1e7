"""How `cure` lays its training on the hardware, and what it expects to need."""

from pathlib import Path

import pytest
import torch
import transformers

from fairseq_ext.hf.model_files import set_precision
from fairseq_ext.workflows.cure.forecast import Speed, Workload, describe_memory, describe_time
from fairseq_ext.workflows.cure.memory import Shape
from fairseq_ext.workflows.cure.settings import CureSettings
from fairseq_ext.workflows.cure.training import Hardware, plan_training
from fairseq_ext.workflows.cure.workflow import _inspect_model
from tests.chat import tiny_network

GB = 10**9


@pytest.fixture(scope="module")
def large():
    """The shape of Llama 3.1 8B."""
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    with torch.device("meta"):
        return Shape.of(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)))


def plan(shape, hardware, flags="", in_half=True):
    path = Path("x")
    settings = CureSettings(model="", prompts=path, out=path, train_flags=flags.split())
    return plan_training(settings, hardware, shape, in_half, [100] * 200 + [280])


def test_the_shape_of_an_8b_model(large):
    states = 2 * 8192 + 2 * 5120 + 3 * 18432
    assert large == Shape(8_030_261_248, 32, 4096, 128256, states, block_cache=2048)


def test_an_8b_model_fits_24_gb_by_checkpointing_which_a_larger_card_does_without(large):
    small_card = Hardware(1, bf16=True, available_bytes=24 * GB)
    small = plan(large, small_card)
    assert small.flags.args.checkpoint_activations and small.flags.args.lora_last_blocks == 16
    assert 17 * GB < small.memory.total < 24 * GB
    assert small.flags.args.decode_max_tokens == small.memory.cache_positions
    assert "on each card, of 24 GB" in describe_memory(small, small_card)
    assert "may not fit" not in describe_memory(small, small_card)
    roomy = plan(large, Hardware(1, bf16=True, available_bytes=80 * GB))
    assert (
        "--checkpoint-activations" not in roomy.flags.words and roomy.essentials == small.essentials
    )

    old_card = Hardware(1, bf16=False, available_bytes=24 * GB)
    assert "may not fit" in describe_memory(plan(large, old_card), old_card)


@pytest.mark.parametrize(
    ("cards", "flags", "processes"), [(2, "", 2), (8, "", 8), (4, "--distributed-world-size 1", 1)]
)
def test_all_cards_together_keep_the_recipe_of_one(large, cards, flags, processes):
    one = plan(large, Hardware(1, bf16=True, available_bytes=80 * GB))
    many = plan(large, Hardware(cards, bf16=True, available_bytes=80 * GB), flags)
    args = many.flags.args
    assert args.distributed_world_size == processes and many.essentials == one.essentials
    assert (str(args.ddp_backend) == "legacy_ddp") == (processes > 1)
    assert processes * args.answers_at_once == 64
    batches = processes * args.update_freq[0]
    assert [batches * each for each in (args.batch_size, args.quotations, args.frames)] == [8, 1, 2]


def test_a_model_in_single_precision_gets_bfloat16_on_a_card_unless_all_of_it_trains(large):
    card = Hardware(1, bf16=True, available_bytes=80 * GB)
    assert plan(large, card, in_half=False).flags.args.bf16
    assert not plan(large, card, "--lora-rank 0", in_half=False).flags.args.bf16


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_the_files_tell_a_models_precision_whatever_its_config_says(tmp_path, stored):
    tiny_network().to(stored).save_pretrained(tmp_path)
    set_precision(tmp_path, torch.float32 if stored == torch.bfloat16 else torch.bfloat16)
    _, is_stored_in_half = _inspect_model(str(tmp_path))
    assert is_stored_in_half == (stored == torch.bfloat16)


def test_the_time_follows_the_updates_and_the_speed(large):
    def minutes(flags, slowness):
        training = plan(large, Hardware(1, bf16=True, available_bytes=80 * GB), flags)
        speed = Speed(slowness * 1e-3, slowness * 1e-3)
        text = describe_time(training, Workload(100, 0, 0), speed)
        return int(text.partition(": ")[2].split()[0])

    usual = minutes("--max-update 100", 1)
    assert minutes("--max-update 200", 1) == pytest.approx(2 * usual, abs=1)
    assert minutes("--max-update 100", 3) == pytest.approx(3 * usual, abs=2)
