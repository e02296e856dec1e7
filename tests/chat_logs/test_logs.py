"""Logs as people have them."""

import csv
import gzip
import io
import json

import pytest
import transformers

from fairseq_ext import InputError
from fairseq_ext.chat_logs.conversations import Conversation, read_conversations
from fairseq_ext.hf.causal.template import Template
from tests.chat import TEMPLATE, THINKING, save_tiny, tiny_tokenizer, write_json
from tests.repeats.texts import LOOPS, START
from tests.support import ext, ext_error, ext_json, write_lines

INSTRUCTION = 'Mend this; it is "torn", I fear.'
SUBJECT = "A café sail"
ASKED = f"{INSTRUCTION}\n\n{SUBJECT}"
SAID = "Done,\nat last."
USER = {"role": "user", "content": ASKED}
ANSWER = {"role": "assistant", "content": SAID}
SYSTEM = {"role": "system", "content": "Be brief."}
RESPONSE = {
    "choices": [{"index": 0, "message": ANSWER | {"refusal": None}, "finish_reason": "stop"}]
}
FORMS = {
    "ShareGPT": {
        "conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": SAID}]
    },
    "Alpaca": {"instruction": INSTRUCTION, "input": SUBJECT, "output": SAID},
    "Alpaca alone": {"instruction": ASKED, "input": "", "output": SAID},
    "request": {"request": {"model": "m", "messages": [USER]}, "response": RESPONSE},
    "batch": {"custom_id": "a", "body": {"messages": [USER]}, "response": {"body": RESPONSE}},
    "question": {"question": ASKED, "answer": SAID, "choices": ["a", "b"]},
}


def turns(file):
    return [[*one.messages, one.answer] for one in read_conversations(file)]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_in_every_layout(tmp_path, name):
    record = FORMS[name]
    layouts = {
        "lines.jsonl": f"{json.dumps(record)}\n" * 2,
        "array.json": json.dumps([record] * 2),
        "indented.txt": "\ufeff" + json.dumps([record] * 2, indent=2).replace("\n", "\r\n"),
        "several.json": json.dumps(record, indent=1) * 2,
    }
    for file, text in layouts.items():
        (tmp_path / file).write_text(text, "utf-8")
        assert turns(tmp_path / file) == [[USER, ANSWER]] * 2


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.tsv", "\t")])
def test_a_table_with_a_header(tmp_path, name, delimiter):
    rows = [
        ["id", "System", " Prompt", "Response"],
        [1, "", ASKED, SAID],
        [],
        [2, "Be brief.", ASKED],
    ]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    file = tmp_path / f"{name}.gz"
    file.write_bytes(gzip.compress(text.getvalue().encode("utf-8-sig")))
    assert turns(file) == [[USER, ANSWER], [SYSTEM, USER, None]]
    assert [one.place[-6:] for one in read_conversations(file)] == ["line 2", "line 7"]


def test_other_shapes(tmp_path):
    file = tmp_path / "a.json"
    file.write_text(json.dumps(["z" * 2_000_000, [SYSTEM, USER]]))
    assert [len(one.question) > 10**6 for one in read_conversations(file)] == [True, False]
    earlier = {"system": "Be brief.", "history": [[ASKED, SAID]], "instruction": ASKED}
    assert turns(write_json(file, [earlier])) == [[SYSTEM, USER, ANSWER, USER, None]]
    plain = write_lines(tmp_path / "a.txt", ["[INST] Answer, then prompt me", "{x}"])
    assert len(read_conversations(plain)) == 2


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "prompt,completion\nWhy?,So.", "could be a table with a header"),
        ("a.csv", "Why?,So.\nHow?,Thus.", "its first line is no header"),
        ("a.csv", "prompt\nWell, why?", "line 2: has 2 cells"),
        ("a.csv", 'prompt\n"Why?\nHow?', "line 2: not CSV"),
        ("a.csv", "id,prompt\n1,", "line 2: the prompt is empty"),
        ("a.json", '{"prompt": ' + "9" * 5000 + "}", "not JSON"),
        ("a.csv", "prompt,Prompt\na,b", "two columns are named"),
        ("a.csv", "question,query\na,b", "has both 'question' and 'query'"),
        ("a.json", '{"prompt": "a", "response": "b", "answer": "c"}', "has both 'response' and"),
        ("a.json", '[{"prompt": "a"}, {"prompt": "b', "is the file whole"),
        ("a.json", '[{"prompt": "a"}, 3]', "item 2: neither an object"),
        ("a.json", json.dumps({"response": {"body": RESPONSE}}), "needs 'messages' or 'prompt'"),
        ("a.json", '{"prompt": "a", "chat_template_kwargs": 3}', "must be an object"),
    ],
    ids=lambda value: value[:24],
)
def test_a_file_that_is_ambiguous_or_broken(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read_conversations(write_lines(tmp_path / name, [text]))


def test_an_answer_that_loops_is_no_example_and_no_human_text(chat, tmp_path):
    loop = LOOPS["numbered"]
    answers = [ANSWER, ANSWER | {"content": loop}, ANSWER | {"reasoning_content": loop}]
    file = write_json(tmp_path / "a.jsonl", [{"messages": [USER, one]} for one in answers])
    assert [one.answer for one in read_conversations(file)] == [ANSWER, None, None]
    human, log = ext_json("evaluate-lm", chat, "--prompts", file, "--compare", file)["rows"]
    assert (human["loop"], human["continuations"]) == (0, [SAID, "", ""])
    assert log["loop"] == 2 / 3 and loop in log["continuations"][2]


def test_repetition_lists_the_loops_of_whole_answers(tmp_path):
    far = " ".join(f"w{n * n}x{n}" for n in range(3000)) + ". "
    call = {"function": {"name": "tide", "arguments": '{"port": "Oban"}'}}
    loop = "Wait\x1b[2J, the ferry is late. " * 20
    records = [
        {"messages": [USER | {"content": loop}, ANSWER]},
        {"messages": [USER, ANSWER, USER, ANSWER | {"content": far + loop}]},
        {"choices": [{"message": ANSWER | {"reasoning_content": START + loop}}]},
        {"messages": [USER, {"role": "assistant", "tool_calls": [call] * 9}]},
        {"custom_id": "failed", "response": None},
    ]
    file = write_json(tmp_path / "log.jsonl", records)
    report = ext_json("repetition", file)
    found = [(one["line"], one["answer"], one["part"]) for one in report["loops"]]
    assert found == [(2, 2, "content"), (3, 1, "reasoning"), (4, 1, "tool calls")]
    assert report["answers"] == 5 and report["loops"][0]["start"] == len(far) + len(loop) // 20
    output = ext("repetition", file)
    assert "line 2, answer 2, content, character" in output and "\x1b" not in output


def test_the_results_of_a_batch_are_matched_by_their_ids(chat, tmp_path):
    requests = [{"custom_id": name, "body": {"messages": [USER]}} for name in "ab"]
    results = []
    for name in "ba":
        choice = {"message": ANSWER | {"content": name}, "finish_reason": "length"}
        results.append({"custom_id": name, "response": {"body": {"choices": [choice]}}})
    flags = ["evaluate-lm", chat, "--compare", write_json(tmp_path / "out.jsonl", results)]
    (row,) = ext_json(*flags, "--prompts", write_json(tmp_path / "in.jsonl", requests))["rows"]
    assert (row["continuations"], row["end"]) == (["a", "b"], 0)
    assert "none has the 'custom_id'" in ext_error(*flags, "--prefixes", 2)


def test_template_variables_from_a_line_and_from_the_flag(tmp_path):
    model = save_tiny(tmp_path / "model", template=THINKING)
    off = '{"enable_thinking": false}'
    kwargs = {"chat_template_kwargs": json.loads(off)}
    records = [{"prompt": "Hi"} | more for more in ({}, kwargs, {"extra_body": kwargs})]
    file = write_json(tmp_path / "a.jsonl", records)
    template = Template.load(model)
    for name, flags, closed in (
        ("a", [], [0, 1, 1]),
        ("b", ["--chat-template-kwargs", off], [1] * 3),
    ):
        ext("import-hf", model, "--out", tmp_path / name, "--test", file, *flags)
        stored = read_conversations(tmp_path / name / "test.jsonl")
        prompts = [template.decode(template.encode(one).prompt) for one in stored]
        assert [prompt.count("</think>") for prompt in prompts] == closed

    def answers(folder, *flags):
        flags += ("--path", model, "--continuation-length", 4, "--frames", 0, "--prompts", file)
        return ext_json("evaluate-lm", tmp_path / folder, *flags)["rows"][0]["continuations"]

    assert answers("a") != answers("a", "--chat-template-kwargs", off) == answers("b")
    importing = "import-hf", model, "--out", tmp_path / "c", "--test", file
    assert "no variable 'thinks'" in ext_error(
        *importing, "--chat-template-kwargs", '{"thinks": 1}'
    )
    write_json(file, [{"prompt": "Hi", "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}])
    assert "line 1: 'chat_template' is no variable" in ext_error(*importing)


@pytest.mark.parametrize(
    "written",
    [
        "{{ call.arguments | tojson }}",
        "{{ '' + call.arguments }}",
        "{{ call.arguments }}",
        '{% for key, value in call.arguments.items() %}{"{{ key }}": "{{ value }}"}{% endfor %}',
    ],
)
def test_tool_arguments_as_text_and_as_an_object(tmp_path, written):
    calls = (
        "{% for c in m.tool_calls or [] %}{% set call = c.function %}" + written + "{% endfor %}"
    )
    tokenizer = tiny_tokenizer(TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + calls))
    template = Template(tokenizer, transformers.LlamaConfig(), None)
    text = '{"port": "Tromsø"}'
    answers = [
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"function": {"name": "a", "arguments": x}}],
        }
        for x in (text, json.loads(text), json.dumps(json.loads(text)))
    ]
    shared = [{"from": "human", "value": "Hi"}]
    shared += [{"from": "function_call", "value": f'{{"name": "a", "arguments": {text}}}'}]
    found = read_conversations(write_json(tmp_path / "a.jsonl", [{"conversations": shared}]))
    for one in found + [Conversation("", "Hi", answer) for answer in answers]:
        assert template.decode_answer(template.encode(one).answer) == text
