"""Agents that make the same tool call turn after turn. All text is model-written."""

import pytest

from fairseq_ext.chat_logs.conversations import read_conversations
from tests.chat import write_json
from tests.chat_logs.api_forms import APIS, assistant, logged, result, user
from tests.support import ext_json


def run_of(ports, results=None, task="Find the tide."):
    """The turns of an agent that asks about each port. They end with its last call."""
    turns = [user(task)]
    for port, text in zip(ports, results or ["No data."] * len(ports), strict=True):
        turns += [assistant(arguments={"port": port}), result(text)]
    return turns[:-1]


def ends(turns):
    return [end for end, turn in enumerate(turns, 1) if turn["role"] == "assistant"]


def one_record(api, turns):
    return [logged(api, turns)]


def growing(api, turns):
    return [logged(api, turns[:end]) for end in ends(turns)]


def window(api, turns):
    return [logged(api, [turns[0], *turns[max(1, end - 5) : end]]) for end in ends(turns)]


def only_what_is_new(api, turns):
    return [logged(api, turns[end - 2 : end]) for end in ends(turns)]


def responses_alone(api, turns):
    return [api.response(turns[end - 1]) for end in ends(turns)]


def transcript(api, turns):
    if hasattr(api, "items"):
        return [item for turn in turns for item in api.items(turn)]
    return list(map(api.message, turns))


def loops(tmp_path, records):
    return ext_json("repetition", write_json(tmp_path / "log.jsonl", records))["loops"]


@pytest.mark.parametrize("api", APIS.values(), ids=APIS)
@pytest.mark.parametrize(
    "layout", [one_record, growing, window, only_what_is_new, responses_alone, transcript]
)
def test_one_call_in_40_turns_is_one_loop(tmp_path, api, layout):
    (loop,) = loops(tmp_path, layout(api, run_of(["Oban"] * 40)))
    assert (loop["part"], loop["text"]) == ("repeated call", 'tide({"port": "Oban"})')
    different = [f"port {number}" for number in range(40)]
    retries = [port for port in different[:8] for _ in range(5)]
    with_checks = [port for new in different for port in (new, "Oban")]
    for ports in (different, retries, with_checks):
        assert loops(tmp_path, layout(api, run_of(ports))) == []


@pytest.mark.parametrize("ports", [["Oban"], ["Oban", "Wick"], ["Oban", "Oban", "Wick", "Ayr"]])
def test_the_rounds_that_make_a_loop(tmp_path, ports):
    def count(rounds, results_change):
        calls = ports * rounds
        results = [f"{n}%" for n in range(len(calls))] if results_change else None
        return len(loops(tmp_path, [{"messages": run_of(calls, results)}]))

    assert (count(9, False), count(10, False)) == (0, 1)
    assert (count(19, True), count(20, True)) == (0, 1)


def test_calls_are_equal_whatever_their_ids_words_and_spacing(tmp_path):
    turns = [user("Find the tide.")]
    for number in range(12):
        arguments = '{"a": 1, "b": 2}' if number % 5 else '{"b":2,"a":1}'
        turn = assistant(f"Attempt {number}.", "", arguments)
        turn["tool_calls"][0]["id"] = f"call {number}"
        turns += [turn, result("No data."), user("Go on.")]
    (loop,) = loops(tmp_path, [{"messages": turns}])
    assert loop["answer"] == 3  # The first "Go on." is new.


def test_one_call_for_each_of_many_requests_is_no_loop(tmp_path):
    api = APIS["chat"]
    runs = [run_of(["Oban"], task=f"Question {number}?") for number in range(40)]
    in_one_chat = [turn for turns in runs for turn in (*turns, result("At noon."))]
    batch = [{"custom_id": str(n), "response": api.response(runs[0][-1])} for n in range(40)]
    assert loops(tmp_path, [{"messages": in_one_chat}]) == []
    assert loops(tmp_path, [logged(api, turns) for turns in runs]) == []
    assert loops(tmp_path, [logged(api, runs[0])] * 40) == []
    assert loops(tmp_path, [logged(api, run_of(["Wick", "Oban"]))] * 40) == []
    assert loops(tmp_path, batch) == []


@pytest.mark.parametrize("link", ["previous_response_id", "session_id"])
def test_interleaved_agents_are_kept_apart(tmp_path, link):
    runs = {"stuck": run_of(["Oban"] * 12), "busy": run_of([f"port {n}" for n in range(12)])}
    records = []
    for number in range(12):
        for name, turns in runs.items():
            record = only_what_is_new(APIS["responses"], turns)[number]
            record["response"]["id"] = f"{name} {number}"
            if link == "session_id":
                record[link] = name
            elif number:
                record["request"][link] = f"{name} {number - 1}"
            records.append(record)
    assert [loop["line"] for loop in loops(tmp_path, records)] == [3]


def test_many_like_calls_in_one_turn_and_an_edit_are_no_loop(tmp_path):
    calls = [assistant(arguments={"page": page})["tool_calls"][0] for page in range(40)]
    passage = " ".join(f"w{number * number}x" for number in range(80))
    edit = assistant(arguments={"old": passage, "new": f"{passage} more"})
    answers = [assistant() | {"tool_calls": calls}, edit]
    assert loops(tmp_path, [{"messages": [user("Read."), one]} for one in answers]) == []


def test_a_call_that_goes_on_with_a_loop_is_no_example(tmp_path):
    records = [{"messages": run_of(["Oban"] * count)} for count in (3, 40)]
    retried, stuck = read_conversations(write_json(tmp_path / "log.jsonl", records))
    assert retried.answer and not stuck.answer
