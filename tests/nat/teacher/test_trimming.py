import pytest
import torch

from fairseq_ext.data.folder import PreparedFolder
from fairseq_ext.models.fairseq import FairseqModel
from fairseq_ext.nat.teacher.loading import load_teacher
from fairseq_ext.nat.teacher.model import previous_tokens
from fairseq_ext.nat.teacher.trimming import choose_tokens
from tests.support import ext, write_lines
from tests.translators import ENGLISH, FAMILIES, GERMAN, save_translator


def test_the_chosen_tokens_are_of_the_texts_language():
    torch.manual_seed(0)
    languages = torch.arange(3000) % 10
    embeddings = 5 + torch.randn(3000, 32) + 2 * torch.randn(10, 32)[languages]
    needed = (languages == 3) & (torch.arange(3000) < 600)
    needed[2999] = True
    chosen = choose_tokens(embeddings, needed, 301)
    assert chosen.tolist() == [*range(3, 3000, 10), 2999]
    assert choose_tokens(embeddings, needed, 5).equal(needed.nonzero()[:, 0])


@pytest.mark.parametrize("family", ["m2m100", "marian-separate", "bart"])
@torch.no_grad()
def test_a_trimmed_teacher_has_the_same_logits_and_its_folder_the_same_text(family, tmp_path):
    model = save_translator(family, tmp_path / "hub", [f"ж{n}" for n in range(2000)])
    teacher = tmp_path / "t/model.pt"
    data = tmp_path / "data"
    out = tmp_path / "trimmed"
    ext("import-hf", model, *FAMILIES[family], "--out", teacher.parent)
    for lang, lines in ("en", ENGLISH), ("de", GERMAN):
        write_lines(tmp_path / f"train.{lang}", lines[:3])
        write_lines(tmp_path / f"valid.{lang}", [lines[3].replace("W", "w")])
    splits = ["--train", tmp_path / "train", "--valid", tmp_path / "valid", "--distilled"]
    ext("prepare", *splits, "--teacher", teacher, "--out", data)
    ext("trim", data, "--teacher", teacher, "--vocab-size", 10, "--out", out)

    old = PreparedFolder(data)
    new = PreparedFolder(out)
    assert len(new.source_dictionary) < len(old.source_dictionary)
    assert "ж7" not in new.source_dictionary
    was, now = (folder.sources("valid")[0] for folder in (old, new))
    assert len(now) > len(was)  # Held-out text has no say, so it is cut finer.
    old_text = old.source_dictionary.string(was, "sentencepiece")
    assert new.source_dictionary.string(now, "sentencepiece") == old_text
    assert new.original_references("valid") == old.original_references("valid") != []

    def logits(folder, path):
        model = FairseqModel(load_teacher(path, folder))
        source = folder.sources("train")[1]
        target = folder.targets("train", "distilled")[1]
        features = model.features(previous_tokens(target[None]), model.encode(source[None]))
        return model.logits(features)

    kept = list(map(old.target_dictionary.index, new.target_dictionary.symbols))
    torch.testing.assert_close(logits(new, out / "model.pt"), logits(old, teacher)[..., kept])
    assert (out / "model.pt").stat().st_size < teacher.stat().st_size
