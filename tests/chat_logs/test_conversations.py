import gzip
import json

import pytest
import transformers

from fairseq_ext import InputError
from fairseq_ext.chat_logs.conversations import read_conversations
from fairseq_ext.hf.causal.template import Template
from tests.chat import END_OF_TEXT, END_OF_TURN, TEMPLATE, tiny_tokenizer, write_json
from tests.support import ext_error, write_lines

ASKED = "Fix  this:\n\tcafe\u0301\u2028 "
SAID = "if x:\n    y"
USER = {"role": "user", "content": ASKED}
ANSWER = {"role": "assistant", "content": SAID}


def encode(file, template=TEMPLATE, words=324):
    config = transformers.LlamaConfig(vocab_size=words)
    encoder = Template(tiny_tokenizer(template), config, None)
    return [encoder.encode(conversation) for conversation in read_conversations(file)]


def rendered(messages, template=TEMPLATE, **options):
    return tiny_tokenizer(template).apply_chat_template(messages, return_dict=False, **options)


def test_every_form_gives_the_tokens_of_the_template(tmp_path):
    parts = {"role": "user", "content": [{"type": "text", "text": ASKED}], "name": None}
    answered = [
        {"messages": [USER, ANSWER], "id": 7},
        {"messages": [parts, ANSWER], "prompt": "a copy, as some data sets have"},
        {"prompt": ASKED, "completion": SAID, "messages": None},
        {"prompt": [USER], "completion": [ANSWER]},
    ]
    open_ones = [
        {"messages": [USER]},
        {"messages": [USER, {"role": "assistant", "content": ""}]},
        {"prompt": ASKED},
        {"prompt": ASKED, "completion": None},
    ]
    prompt = rendered([USER], add_generation_prompt=True)
    whole = rendered([USER, ANSWER])
    for example in encode(write_json(tmp_path / "a.jsonl", answered)):
        assert example.prompt == example.context == prompt
        assert example.context + example.answer == whole[:-1]
        assert example.answer[-1] == END_OF_TURN
    for example in encode(write_json(tmp_path / "b.jsonl", open_ones)):
        assert (example.prompt, example.answer) == (prompt, [])


def test_earlier_turns_belong_to_the_prompt(tmp_path):
    turns = [{"role": "system", "content": "Be brief."}, USER, ANSWER, USER]
    (example,) = encode(write_json(tmp_path / "a.jsonl", [{"messages": [*turns, ANSWER]}]))
    assert example.prompt == rendered(turns, add_generation_prompt=True)
    assert example.answer.count(END_OF_TURN) == 1


def test_a_template_that_opens_its_own_answers_differently(tmp_path):
    template = TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>{% endif")
    (example,) = encode(write_json(tmp_path / "a.jsonl", [{"messages": [USER, ANSWER]}]), template)
    assert example.prompt == rendered([USER], template, add_generation_prompt=True)
    assert example.context + example.answer == rendered([USER, ANSWER])[:-1]
    assert tiny_tokenizer().decode(example.answer) == f"{SAID}<|end|>"


def test_a_template_that_writes_a_finished_conversation_otherwise(tmp_path):
    template = "{% if add_generation_prompt %}Now: {% endif %}" + TEMPLATE + "{{ eos_token * 2 }}"
    (example,) = encode(write_json(tmp_path / "a.jsonl", [{"messages": [USER, ANSWER]}]), template)
    assert tiny_tokenizer().decode(example.answer) == f"{SAID}<|end|>"
    with pytest.raises(InputError, match="line 1: the model has no embedding for the token"):
        encode(tmp_path / "a.jsonl", words=100)


def test_a_model_without_a_template_continues_the_prompt(tmp_path):
    file = write_json(tmp_path / "a.jsonl", [{"prompt": "Name two", "completion": " birds"}])
    (example,) = encode(file, None)
    tokens = tiny_tokenizer().encode
    assert example == (tokens("Name two"), tokens("Name two"), [*tokens(" birds"), END_OF_TEXT])
    with pytest.raises(InputError, match="line 1: this model has no chat template"):
        encode(write_json(file, [{"messages": [USER]}]), None)


def test_files_as_people_save_them(tmp_path):
    line = json.dumps({"messages": [USER, ANSWER]}, ensure_ascii=False)
    clean = encode(write_lines(tmp_path / "clean.jsonl", [line, line]))
    content = f"\ufeff\r\n{line}\r\n\r\n  {line}".encode()
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(content))
    (tmp_path / "a.txt").write_bytes(content)
    assert encode(tmp_path / "a.jsonl.gz") == encode(tmp_path / "a.txt") == clean
    plain = read_conversations(write_lines(tmp_path / "b.txt", ["Why?", "", "{x} is what?"]))
    assert [one.prompt for one in plain] == ["Why?", "{x} is what?"]
    stored = "".join(one.json_line() for one in read_conversations(tmp_path / "a.txt"))
    assert encode(write_lines(tmp_path / "stored.jsonl", [stored])) == clean


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "cut', "not JSON"),
        ('["a"]', "not an object"),
        ('{"title": "a"}', "needs 'messages' or 'prompt', but has 'title'"),
        ('{"prompt": " "}', "the prompt is empty"),
        ('{"prompt": 3}', "'prompt' must be text or a list"),
        ('{"prompt": "\\ud83d"}', "surrogate"),
        ('{"prompt": "a", "completion": 3}', "'completion' must be text"),
        ('{"messages": []}', "the prompt is empty"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "the prompt is empty"),
        ('{"messages": [{"from": "human"}]}', "needs a 'role'"),
        ('{"messages": [{"role": "bot", "content": "a"}]}', "has the role 'bot'"),
        ('{"messages": [{"role": "user", "content": {"type": "image"}}]}', "needs text"),
        ('{"messages": [{"role": "tool", "content": "a"}]}', "refuses it: no tools here"),
        (json.dumps({"prompt": "z" * 500}), "the model has 400 positions"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_refused_with_its_number(tiny_llama, tmp_path, line, message):
    file = write_lines(tmp_path / "a.jsonl", ['{"prompt": "fine"}', "", line])
    error = ext_error("import-hf", tiny_llama, "--out", tmp_path / "out", "--train", file)
    assert f"{file}, line 3: " in error and message in error
    assert list(tmp_path.iterdir()) == [file]
