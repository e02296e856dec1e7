"""What goes wrong on some cards and builds, made to happen here."""

import shutil
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fairseq_ext.checkpoints.placement import Placement, choose_placement
from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.gpu.graphs import Graphs
from fairseq_ext.gpu.guard import FastPath
from fairseq_ext.nat.teacher import ctranslate
from tests.gpu.card import IS_REAL, on_gpu
from tests.support import ext, ext_json
from tests.unlikelihood.chat.test_long_answers import Largest


def test_no_attention_may_take_cudnn(chat, aligned, teacher, student, tales, language_model):
    stock = F.scaled_dot_product_attention
    allowed = []

    def attention(*args, **kwargs):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return stock(*args, **kwargs)

    short = ["--continuation-length", 3, "--prefixes", 1, "--frames", 0, "--blocks", 1]
    for command in (
        ["evaluate-lm", chat, "--path", chat / "model.pt", *short],
        ["evaluate-lm", tales, "--path", language_model, *short],
        ["evaluate-lm", aligned, "--path", teacher, *short],
        ["evaluate-mt", aligned, "--path", student, "--teacher", teacher, "--npd-samples", 2],
    ):
        with mock.patch.object(F, "scaled_dot_product_attention", attention):
            ext_json(*command, "--cpu")
        assert allowed and not any(allowed), command[:2]
        allowed.clear()
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_the_check_of_a_graph_makes_nothing_larger_than_its_state():
    with on_gpu():
        state = torch.ones(2**21, dtype=torch.float16, device="cuda")
        with Largest() as memory:
            Graphs(state.device).capture(lambda: [state.add_(1)[:1]], [state])
        assert memory.size == state.nbytes and (state == 1).all()


def test_a_path_that_runs_out_of_memory_is_tried_ever_more_rarely():
    path = FastPath("a path")
    check = mock.Mock(side_effect=torch.OutOfMemoryError)
    for _ in range(100):
        assert path.run(torch.device("cuda"), torch.float32, None, check, None, lambda: 7) == 7
    assert check.call_count == 5


@pytest.mark.skipif(IS_REAL, reason="it stands in for an older PyTorch")
def test_a_broken_capture_releases_the_allocator_under_its_older_name(monkeypatch):
    with on_gpu(), monkeypatch.context() as patch:
        patch.delattr(torch._C, "_cuda_endAllocateToPool", raising=False)
        end = mock.Mock()
        patch.setattr(torch._C, "_cuda_endAllocateCurrentStreamToPool", end, raising=False)
        with pytest.raises(ZeroDivisionError):
            work = mock.Mock(side_effect=[[], ZeroDivisionError])
            Graphs(torch.device("cuda", 0)).capture(work)
    assert end.call_count == 1


def test_a_card_that_is_too_old_leaves_the_work_to_the_cpu():
    error = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    with on_gpu():
        assert choose_placement(False, False).device.type == "cuda"
        with mock.patch.object(torch, "ones", side_effect=error):
            assert choose_placement(False, False).device.type == "cpu"


def test_distilling_goes_on_where_ctranslate2_lacks_its_cublas(prepared, teacher, tmp_path):
    def start(search, *_):
        search._engine = mock.Mock()
        search._engine.translate_batch.side_effect = RuntimeError("libcublas.so.12 is not found")

    folder = shutil.copytree(prepared, tmp_path / "data")
    placement = mock.MagicMock(Placement, device=torch.device("cuda"))
    placement.__iter__.return_value = ["cpu", torch.float32]
    with (
        mock.patch.object(ctranslate.TranslatorSearch, "_start", start),
        mock.patch("fairseq_ext.nat.commands.distill.choose_placement", return_value=placement),
    ):
        ext("distill", folder, "--teacher", teacher, "--ctranslate2", "int8")
    assert PreparedFolder(folder).distilled_origin("train").endswith("beam 1")
