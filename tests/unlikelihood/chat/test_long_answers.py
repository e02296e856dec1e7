"""Answers of thousands of tokens, in memory that is linear in their length."""

import random
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fairseq_ext.generate.rules import Generated
from fairseq_ext.unlikelihood.chat.answers import Answers
from tests.chat import save_tiny, tiny_tokenizer, write_json
from tests.support import ext, ext_json
from tests.unlikelihood.chat.test_chat import build


class Largest(TorchDispatchMode):
    """The bytes of the largest tensor that is made."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = (one for one in tree_leaves(result) if isinstance(one, torch.Tensor))
        self.size = max(
            [self.size, *(t.untyped_storage().nbytes() for t in tensors if not t.is_mkldnn)]
        )
        return result


@pytest.mark.slow
def test_no_tensor_has_a_byte_for_each_pair_of_positions(tmp_path):
    length = 4000
    model = save_tiny(tmp_path / "model", max_position_embeddings=5000, num_hidden_layers=1)
    generator = random.Random(0)
    words = ["".join(generator.choices("qxzjvw", k=5)) for _ in range(length // 6)]
    text = " ".join(words[:-20] + words[:20])
    answer = torch.tensor([tiny_tokenizer().encode(text)])
    assert answer.size(1) > 0.99 * length
    file = write_json(tmp_path / "a.jsonl", [{"prompt": "Go on.", "completion": text}] * 9)
    ext("import-hf", model, "--out", tmp_path / "data", "--train", file, "--test", file)
    flags = ["--lora-rank", 2, "--ul-continuation-length", length, "--ul-ngram", 8, "--ul-joint"]
    network, criterion, sample, _ = build(tmp_path / "data", *flags)
    with (
        mock.patch("fairseq_ext.evaluate.prompts.ANSWER_LENGTH", 4),
        Largest() as memory,
        mock.patch.object(Answers, "_generate", return_value=[Generated(answer[0])] * 3),
    ):
        loss, _, log = criterion(network, sample)
        loss.backward()
        flags = ["--compare", file, "--path", model, "--prefixes", 1, "--frames", 0]
        flags += ["--html", tmp_path / "page.html"]
        _, own, compared = ext_json("evaluate-lm", tmp_path / "data", *flags)["rows"]
    assert log["seq_loss"] > 0 and own["ppl"] > 1 and compared["length"] == answer.size(1)
    assert memory.size < len(sample["id"]) * length**2
