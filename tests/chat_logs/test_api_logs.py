"""Logs of OpenAI's, Anthropic's and Ollama's APIs. All text is model-written."""

import json
import random

import pytest
import transformers

from fairseq_ext import InputError
from fairseq_ext.chat_logs.conversations import Conversation, read_conversations
from fairseq_ext.chat_logs.exchanges import read_exchange
from fairseq_ext.chat_logs.messages import make_turn, parts_of
from fairseq_ext.hf.causal.template import Template
from tests.chat import TEMPLATE, tiny_tokenizer, write_json
from tests.chat_logs.api_forms import (
    APIS,
    SYSTEM,
    TOOLS,
    assistant,
    logged,
    result,
    server_sent,
    user,
)
from tests.support import ext, ext_error, ext_json, write_lines

LOOP = "The ferry is late again today. " * 30
HISTORY = [
    user("When is high tide at Oban?"),
    assistant("I will look.", "The tool knows.", {"port": "Oban"}),
    result("At noon."),
]
ANSWER = assistant("At noon. And Wick?", "Wick may matter too.", {"port": "Wick"})
LOOPING = {
    "reasoning": assistant("At noon.", LOOP),
    "content": assistant(LOOP, "Tell them."),
    "tool calls": assistant("Once more.", "", {"port": LOOP}),
}
RESPONSES = APIS["responses"]
ANTHROPIC = APIS["anthropic"]
OLLAMA = APIS["ollama"]
every_api = pytest.mark.parametrize("api", APIS.values(), ids=APIS)


def repetition(tmp_path, records):
    return ext_json("repetition", write_json(tmp_path / "log.jsonl", records))


def places(report):
    return [(loop["line"], loop["answer"], loop["part"]) for loop in report["loops"]]


def meaning(turns):
    return [(turn["role"], parts_of(turn)) for turn in turns]


def conversations(tmp_path, records):
    return read_conversations(write_json(tmp_path / "log.jsonl", records))


def ways_to_log(api, turn):
    """Records that each hold this answer, without its request."""
    response = api.response(turn)
    return [
        response,
        {"response": response},
        {"custom_id": "a", "response": {"status_code": 200, "body": response}},
        {"response": api.chunks(turn)},
        {"chunks": api.chunks(turn)},
        {"response": server_sent(api.chunks(turn))},
    ]


@every_api
@pytest.mark.parametrize("part", LOOPING)
def test_a_loop_is_found_in_every_part_of_every_form(tmp_path, api, part):
    records = [logged(api, [*HISTORY, ANSWER]), logged(api, [*HISTORY, LOOPING[part]])]
    records += ways_to_log(api, LOOPING[part])
    report = repetition(tmp_path, records)
    assert places(report) == [(2, 2, part), *((line, 1, part) for line in range(3, 9))]
    assert (report["answers"], report["records"], report["no-answer"]) == (10, 8, 0)


@every_api
def test_a_prompt_keeps_its_system_prompt_tools_reasoning_and_calls(tmp_path, api):
    request = api.request(HISTORY)
    records = [{"request": request} | one for one in ways_to_log(api, ANSWER)[1:]]
    records.append(request | {"response": api.response(ANSWER)})
    found = conversations(tmp_path, records)
    stored = write_lines(tmp_path / "stored.jsonl", [one.json_line() for one in found])
    expected = meaning([make_turn("system", SYSTEM), *HISTORY, ANSWER])
    assert len(found) == 6
    for one in found + read_conversations(stored):
        assert meaning([*one.messages, one.answer]) == expected
        assert one.tools == TOOLS


@every_api
@pytest.mark.parametrize("layout", ["lines", "wrapped", "events"])
def test_a_stream_with_a_chunk_on_each_line_is_one_answer(tmp_path, api, layout):
    first = api.chunks(ANSWER)
    broken_off = api.chunks(LOOPING["content"])[:-5]
    chunks = first + api.chunks(LOOPING["tool calls"]) + broken_off
    file = tmp_path / "log"
    if layout == "events":
        file.write_text(server_sent(chunks))
    elif layout == "wrapped":
        write_json(file, [{"time": time, "response": one} for time, one in enumerate(chunks)])
    else:
        write_json(file, chunks)
    report = ext_json("repetition", file)
    assert [loop["part"] for loop in report["loops"]] == ["tool calls", "content"]
    assert (report["answers"], report["no-answer"]) == (3, 0)
    assert read_exchange({"response": first}, "").ended
    assert not read_exchange({"response": broken_off}, "").ended


def test_interleaved_streams_are_kept_apart(tmp_path):
    varied = " ".join(f"w{n * n}x" for n in range(300))[: len(LOOP)]
    pairs = zip(
        APIS["chat"].chunks(assistant(varied), "a"),
        APIS["chat"].chunks(assistant(LOOP), "b"),
        strict=True,
    )
    report = repetition(tmp_path, [chunk for pair in pairs for chunk in pair])
    assert (places(report), report["records"]) == ([(2, 1, "content")], 2)


def test_a_stream_whose_chunks_each_have_a_new_id(tmp_path):
    chunks = APIS["chat"].chunks(assistant(LOOP))[:-1] * 2
    report = repetition(tmp_path, [chunk | {"id": str(n)} for n, chunk in enumerate(chunks)])
    assert (len(report["loops"]), report["answers"]) == (2, 2)


def test_reasoning_that_is_only_in_its_details(tmp_path):
    message = assistant("At noon.") | {"reasoning_details": [{"text": LOOP}]}
    records = [{"choices": [{key: message}]} for key in ("message", "delta")]
    assert places(repetition(tmp_path, records)) == [(1, 1, "reasoning"), (2, 1, "reasoning")]


def test_ollama_generate(tmp_path):
    request = {"model": "m", "system": SYSTEM, "prompt": "When?"}
    response = {"model": "m", "response": "At noon.", "thinking": "Hm.", "done": True}
    response["context"] = [1, 2, 3]
    for one in conversations(
        tmp_path, [{"request": request, "response": response}, request | response]
    ):
        expected = [make_turn("system", SYSTEM), user("When?"), assistant("At noon.", "Hm.")]
        assert meaning([*one.messages, one.answer]) == meaning(expected)
    chunks = [{"model": "m", "response": f"{word} ", "done": False} for word in LOOP.split()]
    records = [response | {"thinking": LOOP}, response, *chunks, response | {"response": ""}]
    report = repetition(tmp_path, records)
    assert (places(report), report["answers"]) == ([(1, 1, "reasoning"), (3, 1, "content")], 3)


def test_a_batch_of_anthropic(chat, tmp_path):
    requests = [{"custom_id": name, "params": {"messages": [user("Hi")]}} for name in "ab"]
    results = []
    for name, reason in (("b", "max_tokens"), ("a", "end_turn")):
        message = ANTHROPIC.response(assistant(name)) | {"stop_reason": reason}
        results.append({"custom_id": name, "result": {"type": "succeeded", "message": message}})
    flags = ["--prompts", write_json(tmp_path / "in.jsonl", requests)]
    flags += ["--compare", write_json(tmp_path / "out.jsonl", results)]
    (row,) = ext_json("evaluate-lm", chat, *flags)["rows"]
    assert (row["continuations"], row["end"]) == (["a", "b"], 0.5)
    expired = {"custom_id": "c", "result": {"type": "expired"}}
    assert repetition(tmp_path, [*results, expired])["no-answer-lines"] == [3]


def test_anthropic_goes_on_with_an_answer_that_the_request_begins(tmp_path):
    record = logged(ANTHROPIC, [user("When?"), assistant("At"), assistant(" noon.")])
    (one,) = conversations(tmp_path, [record])
    assert (one.messages[-1], one.answer) == (user("When?"), assistant("At noon."))


def test_a_response_that_was_logged_as_text_is_told_from_an_answer_in_json(tmp_path):
    as_text = json.dumps(ANTHROPIC.response(assistant("At noon.")))
    answer = '{"choices": [{"message": "tea"}], "done": true}'
    found = conversations(tmp_path, [{"prompt": "a", "response": x} for x in (as_text, answer)])
    assert [one.answer["content"] for one in found] == ["At noon.", answer]


def test_turns_that_the_server_kept_are_taken_from_the_log(tmp_path):
    first = logged(RESPONSES, HISTORY[:2])
    first["response"]["id"] = "resp_1"
    second = logged(RESPONSES, [HISTORY[2], ANSWER])
    second["request"] |= {"previous_response_id": "resp_1", "instructions": "Be kind."}
    _, one = conversations(tmp_path, [second, first, second])
    assert meaning(one.messages) == meaning([make_turn("system", "Be kind."), *HISTORY])

    del second["request"]["previous_response_id"]
    for record in (first, second):
        record["request"]["conversation"] = "conv_1"
    _, one = conversations(tmp_path, [first, second])
    assert meaning(one.messages[1:]) == meaning(HISTORY)


def test_records_without_an_answer_are_counted(tmp_path, caplog):
    history = [user("Hi"), assistant("Hello."), user("Go on.")]
    records = [
        {"prompt": "Hi", "completion": "Hello."},
        {"prompt": "Hi", "said": LOOP},
        {"messages": history, "response": {"candidates": [{"parts": [LOOP]}]}},
        {"messages": history[:2], "response": {"said": LOOP}},
        {"request": {"messages": history}, "response": {"error": {"message": "Busy."}}},
        {"input": ["an", "embedding"]},
    ]
    report = repetition(tmp_path, records)
    assert (report["no-answer"], report["no-answer-lines"]) == (5, [2, 3, 4, 5, 6])
    assert "no-answer\t5\n" in ext("repetition", tmp_path / "log.jsonl")
    summary = "0 of 4 answers loop; found no answer in 5 of 6 records (lines 2, 3,"
    assert summary in caplog.text
    unknown = write_json(tmp_path / "unknown.jsonl", [records[1]] * 2)
    assert "no answer in 2 of 2 records" in ext_error("repetition", unknown, "--json")


def test_white_space_reaches_the_loop_rule(tmp_path):
    spaces = " " * 3000
    call = assistant(arguments=f'{{"port": "Oban"{spaces}}}')
    records = [logged(api, [user("Hi"), assistant(spaces)]) for api in APIS.values()]
    records += [{"completion": "Done." + "\n" * 3000}, {"messages": [user("Hi"), call]}]
    report = repetition(tmp_path, records)
    assert (len(report["loops"]), report["answers"], report["no-answer"]) == (6, 6, 0)
    for name, header in (("a.txt", []), ("a.csv", ["completion"])):
        file = write_lines(tmp_path / name, [*header, spaces, f"Done.{spaces}", "Done."])
        report = ext_json("repetition", file)
        assert (len(report["loops"]), report["answers"]) == (2, 3)


def not_text_records(answer):
    """Records whose prompts a text model cannot be given."""
    image = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    requests = [
        {"messages": [user([{"type": "image_url", "image_url": {"url": "data:,"}}])]},
        {"messages": [user([{"type": "text", "text": "Hear."}, {"type": "input_audio"}])]},
        {"input": [user([{"type": "input_file", "file_id": "f"}])]},
        {"input": [user("Hi"), {"type": "computer_call_output", "output": {}}]},
        {"input": [user("Hi"), {"type": "additional_tools", "role": "developer", "tools": []}]},
        {"messages": [user([{"type": "tool_result", "content": [image]}])]},
        {"messages": [user([{"type": "hologram"}])]},
        {"messages": [user("Look.") | {"images": ["AAAA"]}]},
        {"model": "m", "prompt": "Look.", "images": ["AAAA"]},
    ]
    return [{"request": one, "response": OLLAMA.response(answer)} for one in requests]


def test_an_image_does_not_stop_repetition(tmp_path):
    report = repetition(tmp_path, not_text_records(assistant(LOOP)))
    assert [loop["line"] for loop in report["loops"]] == list(range(1, 10))


def test_what_is_not_text_is_left_out_of_the_prompts_and_counted(
    tiny_llama, chat, tmp_path, caplog
):
    searched = logged(RESPONSES, [user("Search."), assistant("Found.")])
    searched["response"]["output"].insert(0, {"type": "web_search_call", "action": {"query": "a"}})
    records = not_text_records(assistant("Seen."))
    plain = {"prompt": "Hi", "completion": "Hello."}
    file = write_json(tmp_path / "a.jsonl", [*records, searched, plain])
    ext("import-hf", tiny_llama, "--out", tmp_path / "data", "--train", file)
    log = caplog.text
    assert "left out 9 of 11 prompts" in log and "line 10: the answer is more than text" in log
    stored = read_conversations(tmp_path / "data/train.jsonl")
    assert [one.answer for one in stored] == [None, assistant("Hello.")]

    file = write_json(tmp_path / "b.jsonl", [*records, plain])
    rows = ext_json("evaluate-lm", chat, "--prompts", file, "--compare", file)["rows"]
    assert rows[-1]["continuations"] == ["Hello."]
    with pytest.raises(InputError, match="every prompt holds what a text model cannot be given"):
        conversations(tmp_path, records)


def test_a_stored_prompt_with_the_key_of_an_image_still_opens(tmp_path):
    (one,) = conversations(tmp_path, [{"prompt": [user("Look.") | {"images": ["AAAA"]}]}])
    assert one.question == "Look."


def rendered(source, prompt, answer):
    template = Template(tiny_tokenizer(source), transformers.LlamaConfig(), None)
    example = template.encode(Conversation("", prompt, answer))
    return template.decode(example.context + example.answer)


@pytest.mark.parametrize("ours", ["reasoning_content", "thinking", "reasoning"])
@pytest.mark.parametrize("theirs", ["reasoning_content", "thinking"])
def test_a_template_gets_the_reasoning_under_its_own_key(ours, theirs):
    source = TEMPLATE.replace("{{ m.content }}", f"{{{{ m.{theirs} }}}}{{{{ m.content }}}}")
    assert "Hm.Noon." in rendered(source, "When?", assistant("Noon.") | {ours: "Hm."})


def test_a_template_that_refuses_reasoning_and_content_before_a_call():
    refusal = "{{ raise_exception('both') if m.thinking and m.content else m.thinking }}"
    source = TEMPLATE.replace("{{ m.content }}", refusal + "{{ m.content }}")
    assert "The tool knows.\n\nI will look." in rendered(source, "When?", HISTORY[1])


def test_a_template_that_shows_only_one_system_prompt_loses_none():
    shown = "m.role in ('user', 'assistant') or (m.role == 'system' and loop.first)"
    source = TEMPLATE.replace("{{ m.content }}", f"{{{{ m.content if {shown} }}}}")
    prompt = [make_turn("system", "Be brief."), make_turn("developer", "Be kind."), user("When?")]
    assert "system\nBe brief.\n\nBe kind." in rendered(source, prompt, assistant("Noon."))
    assert "system\nBe kind." in rendered(source, prompt[1:], assistant("Noon."))
    assert rendered(TEMPLATE, prompt, assistant("Noon.")).count("system") == 2


def damaged(value, rng):
    """A copy of a JSON value with some of its values replaced by those of other types."""
    if rng.random() < 0.04:
        return rng.choice([None, 3, True, "", "text", [], {}, [None], [{}], {"type": []}])
    if isinstance(value, dict):
        return {key: damaged(one, rng) for key, one in value.items() if rng.random() > 0.02}
    if isinstance(value, list):
        return [damaged(one, rng) for one in value]
    return value


@every_api
def test_no_damaged_record_stops_repetition(tmp_path, api):
    rng = random.Random(0)
    whole = [logged(api, [*HISTORY, ANSWER]), *ways_to_log(api, ANSWER), *api.chunks(ANSWER)]
    records = [damaged(record, rng) for record in whole * 40]
    records = [record for record in records if isinstance(record, dict)]
    last = {"completion": LOOP}
    assert repetition(tmp_path, [*records, last])["loops"][-1]["line"] == len(records) + 1


def test_the_shared_cases(corpora):
    for name in ("responses", "anthropic", "ollama"):
        report = ext_json("repetition", corpora / f"cases/logs/{name}.jsonl")
        assert places(report) == [(1, 2, "content")]
    assert ext_json("repetition", corpora / "cases/logs/unknown.jsonl")["no-answer-lines"] == [2]
