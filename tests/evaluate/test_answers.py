"""`evaluate-lm` on prompts and on translations, and the parts that every table shares."""

import math
import re
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fairseq_ext import InputError
from fairseq_ext.chat_logs.conversations import Conversation
from fairseq_ext.evaluate import structured_text
from fairseq_ext.evaluate.structured_text import structured_examples
from fairseq_ext.generate.rules import GenerationConfig, sample_tokens
from fairseq_ext.hf.causal.template import Template
from fairseq_ext.models.hugging_face import HuggingFaceModel
from fairseq_ext.unlikelihood.chat.structured import HELD_OUT, TRAINED
from tests.chat import (
    END_OF_TURN,
    PAIRS,
    generate,
    save_tiny,
    tiny_network,
    tiny_tokenizer,
    write_json,
    write_prompts,
)
from tests.evaluate.test_running_text import SHORT, Page
from tests.support import best_texts, ext, ext_error, ext_json, stock, write_lines

LENGTH = ["--continuation-length", 30, "--frames", 0]


def rows(*arguments):
    return ext_json("evaluate-lm", *arguments)["rows"]


@torch.no_grad()
def test_the_figures_match_transformers(chat):
    network = tiny_network()
    tokenizer = tiny_tokenizer()
    answers = []
    losses = []
    for asked, said in PAIRS:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": asked}], add_generation_prompt=True, return_dict=False
        )
        answers.append([token for token in generate(network, prompt, 30) if token not in (0, 2)])
        given = [*tokenizer.encode(said), END_OF_TURN]
        logits = network(torch.tensor([prompt + given[:-1]])).logits[0, -len(given) :]
        losses += F.cross_entropy(logits, torch.tensor(given), reduction="none").tolist()
    human, row = rows(chat, "--path", chat / "model.pt", *LENGTH)
    assert human["continuations"] == [said for _, said in PAIRS] and human["end"] == 1
    assert row["continuations"] == list(map(tokenizer.decode, answers))
    assert row["ppl"] == pytest.approx(math.exp(np.mean(losses)), rel=1e-4)
    assert row["length"] == pytest.approx(np.mean([len(a) for a in answers]))
    assert row["end"] == pytest.approx(np.mean([len(a) < 30 for a in answers]))


def test_a_hugging_face_model_as_it_is(chat, tiny_llama, tmp_path):
    flags = [*LENGTH, "--judge", tiny_llama, "--prefixes", 4]
    _, ours, theirs = rows(chat, "--path", chat / "model.pt", "--path", tiny_llama, *flags)
    _, alone = rows(write_prompts(tmp_path / "a.jsonl"), "--path", tiny_llama, *flags)
    for name in ("continuations", "ppl", "judge-ppl", "loop"):
        assert ours[name] == theirs[name] == alone[name]
    assert set(theirs["p-values"].values()) == {1} and ours["p-values"] == {}
    plain = write_lines(tmp_path / "a.txt", ["Why?"])
    (row,) = rows(chat, "--prompts", plain, "--path", chat / "model.pt", *LENGTH)
    assert len(row["continuations"]) == 1 and not {"ppl", "holds"} & {*row}


def test_rivals_and_text_from_elsewhere(chat, tmp_path):
    looping = save_tiny(tmp_path / "looping", initializer_range=0.02)
    texts = [f"So: {PAIRS[0][1]}!", "", "z " * 300, "z" * 12, PAIRS[4][0], *["Yes"] * 4]
    records = [{"prompt": p, "completion": t} for (p, _), t in zip(PAIRS, texts, strict=True)]
    records[3]["ended"] = False
    files = write_json(tmp_path / "a.jsonl", records), tmp_path / "a.txt"
    write_lines(files[1], (text.replace("\n", " ") for text in texts))
    flags = ["--rival", "greedy+block-own:3", "--compare", files[0], "--compare", files[1]]
    _, greedy, rival, second, first_file, second_file = rows(
        chat, "--path", looping, "--path", chat / "model.pt", *LENGTH, *flags
    )
    assert (rival["seq-rep-4"], second["search"]) == (0, "greedy") and greedy["seq-rep-4"] > 0.5
    assert rival["p-values"]["seq-rep-4"] == pytest.approx(2 / 2**9, abs=2e-3)
    assert first_file["continuations"][2] == "z " * 15
    _, first_file, second_file = rows(chat, *flags[2:])
    names = ("loop", "echo", "end", "holds")
    assert [first_file[name] * 9 for name in names] == pytest.approx([1, 1, 8, 1])
    assert [second_file[name] * 9 for name in names] == pytest.approx([1, 1, 9, 1])
    assert first_file["continuations"] == texts and first_file["loop-starts"][:3] == [None, None, 2]


@torch.no_grad()
def test_structured_text_matches_a_loop_and_has_the_paired_test(tmp_path):
    paths = [save_tiny(tmp_path / str(n), seed=n, max_position_embeddings=2000) for n in (0, 1)]
    file = write_lines(tmp_path / "a.txt", ["Why?"])
    flags = ["--continuation-length", 1]
    flags += ["--rival", "greedy+presence_penalty:9", "--rival", "greedy+block-own:8"]
    flags += ["--rival", "beam:2", "--frames", 1]
    row, presence, blocked, beam, other = rows(file, "--path", paths[0], "--path", paths[1], *flags)
    template = Template.load(paths[0])
    network = tiny_network()
    for column, kinds, count in (("frames", TRAINED, 5), ("unseen-frames", HELD_OUT, 2)):
        examples = structured_examples(template, Conversation("", ""), kinds, 1)
        assert len(examples) == count
        wrong = []
        for example in examples:
            answer = example.answer
            logits = network(torch.tensor([example.context + answer[:-1]])).logits[0]
            best = logits[-len(answer) :].argmax(dim=1).tolist()
            seen = []
            for place in range(7, len(answer)):
                run = answer[place - 7 : place + 1]
                if run in seen:
                    wrong.append(best[place] != answer[place])
                seen.append(run)
        assert row[column] == beam[column] == pytest.approx(np.mean(wrong))
        assert row[column] < 1 and presence[column] == blocked[column] == 1
        assert column in other["p-values"] and column in blocked["p-values"]


def test_a_model_that_knows_its_frames_loses_them_to_the_search(tmp_path):
    """The model is sure of each right token, by a lead of 2."""
    template = Template.load(save_tiny(tmp_path, max_position_embeddings=2000))

    def logits_at(_model, example, places):
        return 2.0 * F.one_hot(torch.tensor(example.answer)[places], 324)

    expected = {"greedy": 0, "greedy+presence_penalty:1.9": 0, "greedy+presence_penalty:2.1": 1}
    searches = {name: GenerationConfig.parse(name) for name in [*expected, "temperature:0.35"]}
    model = HuggingFaceModel(tiny_network())
    with mock.patch.object(structured_text, "_logits_at", logits_at):
        figures = structured_text.structured_text_figures(
            model, template, Conversation("", ""), 3, 1, searches
        )
    shares = {name: own["frames"].value for name, own in figures.items()}
    drawn_wrongly = 323 / (323 + math.exp(2 / 0.35))
    assert shares == expected | {"temperature:0.35": pytest.approx(drawn_wrongly, abs=0.05)}


def test_a_temperature_divides_the_logits_before_the_draw():
    logits = torch.tensor([[0, 1, 2, -torch.inf]])
    uniforms = torch.arange(1000) / 1000
    for text, kept in (("temperature:0.5", 3), ("top-k:2+temperature:0.5", 2)):
        drawn = sample_tokens(logits.expand(1000, -1), GenerationConfig.parse(text), uniforms)
        expected = (2 * logits[0, 3 - kept : 3]).softmax(dim=0)
        assert drawn.bincount()[3 - kept :] / 1000 == pytest.approx(expected, abs=2e-3)
    for text in ("greedy+temperature:2", "beam:2+temperature:2", "temperature:0"):
        with pytest.raises(InputError, match="is not a search"):
            GenerationConfig.parse(text)


def test_the_page_has_the_answers_side_by_side_as_text(chat, tmp_path):
    said = "<script>é🙂 \x1b[2J" * 3
    file = write_json(tmp_path / "a.jsonl", [{"prompt": "<b>Hi</b>", "completion": said}])
    empty = write_json(tmp_path / "<i>.jsonl", [{"completion": ""}])
    flags = ["--prompts", file, "--compare", empty, "--show", 1, "--html", tmp_path / "page.html"]
    flags += ["--bootstrap"]
    output = ext(
        "evaluate-lm", chat, "--path", chat / "model.pt", "--continuation-length", 99, *flags
    )
    assert "Prompt 0" in output and "p=1.000" in output and "\x1b" not in output
    page = Page((tmp_path / "page.html").read_text())
    assert "mark" in page.tags and not {"script", "b", "i"} & page.tags
    assert all(text in page.text for text in (said, "<b>Hi</b>", "Answers side by side"))
    write_json(empty, [{"completion": "So " + "<go> " * 40}])
    ext("evaluate-lm", chat, *flags)
    before, after = (tmp_path / "page.html").read_text().split('<span class="loop"></span>')
    assert Page(before).text.endswith("So <go> <") and "<go>" not in after


def test_the_printed_table_fits_a_terminal_and_loses_no_figure(tales, language_model, tmp_path):
    path = shutil.copy(language_model, tmp_path / f"{'long ' * 30}.pt")
    flags = [tales, "--path", path, *SHORT, "--prefixes", 3]
    *lines, signature = ext("evaluate-lm", *flags).splitlines()
    assert max(map(len, lines)) <= 100 and signature.startswith("split:test")
    cells = " ".join(lines).split()
    _, row = rows(*flags)
    for name in row["intervals"].keys() - {"ppl"}:
        digits = 0 if name.startswith("uniq") else 3
        assert name in cells and f"{row[name]:.{digits}f}" in cells
    assert not any(re.fullmatch(r"[\d.]+-[\d.]+", cell) for cell in cells)


def test_a_translation_model(prepared, teacher, tmp_path):
    flags = ["--path", teacher, "--beam", 1, "--post-process", "sentencepiece", "--max-len-b", 200]
    output = stock("generate", prepared, *flags)
    (tmp_path / "stock.txt").write_text(output)
    flags = ["--compare", tmp_path / "stock.txt", "--rival", "beam:3+dry:0.8", "--rival", "beam:3"]
    flags += ["--judge", teacher]
    human, greedy, _, beam, compared = rows(prepared, "--path", teacher, *flags)
    assert [text.strip() for text in greedy["continuations"]] == list(best_texts(output).values())
    assert greedy["continuations"] == compared["continuations"]
    assert greedy["end"] == compared["end"] > 0.5
    assert human["judge-ppl"] == pytest.approx(greedy["ppl"])
    assert beam["continuations"] != greedy["continuations"]
    assert rows(prepared, *flags[:2])[1]["seq-rep-4"] == compared["seq-rep-4"]
    single = rows(prepared, "--path", teacher, "--search", "beam:3", "--max-tokens", 1)[1]
    assert single["continuations"] == beam["continuations"]


def test_running_text_takes_a_gpt2_and_text_from_elsewhere(tiny_gpt2, text, tmp_path):
    data = tmp_path / "data"
    ext("import-hf", tiny_gpt2, "--running-text", "--out", data, "--test", text / "test.txt")
    flags = [*SHORT, "--prefixes", 2, "--blocks", 2, "--judge", data / "model.pt"]
    file = write_json(tmp_path / "a.jsonl", [{"completion": " a\nb"}, {"completion": "z" * 99}])
    paths = ["--path", data / "model.pt", "--path", tiny_gpt2, "--compare", file]
    _, ours, theirs, compared = rows(data, *paths, *flags)
    assert (ours["ppl"], ours["continuations"]) == (theirs["ppl"], theirs["continuations"])
    assert compared["continuations"] == [" a\nb", "z" * 20]


def test_mistakes(chat, tiny_llama, tales, prepared, student, tmp_path):
    start = chat / "model.pt"
    file = write_prompts(tmp_path / "a.jsonl")
    shuffled = [{"prompt": p, "completion": a} for p, a in PAIRS[::-1]]
    for data, path, flags, message in (
        (chat, start, ["--split", "dev"], "no split named 'dev'; it has test, train, valid"),
        (chat, tmp_path, [], "cannot load"),
        (chat, start, ["--against", 2], "only 1 rows"),
        (chat, start, ["--compare", write_lines(tmp_path / "b", ["a"])], "9 texts are needed"),
        (
            chat,
            start,
            ["--compare", write_json(tmp_path / "c", shuffled)],
            "line 1 answers another",
        ),
        (chat, start, ["--compare", write_prompts(tmp_path / "d", False)], "needs a 'completion'"),
        (file, start, [], "needs the chat folder"),
        (tales, tiny_llama, SHORT, "give a file of prompts as DATA"),
        (tales, tiny_llama, ["--prompts", file], "needs a chat folder"),
        (prepared, student, [], "use evaluate-mt"),
    ):
        assert message in ext_error("evaluate-lm", data, "--path", path, *flags)
