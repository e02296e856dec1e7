"""Logs whose loop a reader could lose on the way. All text here is model-written."""

import json

import pytest

from tests.chat import write_json
from tests.support import ext_json, write_lines

LOOP = "The owl sat on the old oak tree. " * 30


def chunks(name, text):
    deltas = [{"content": f"{word} "} for word in text.split()]
    return [{"id": name, "choices": [{"index": 0, "delta": delta}]} for delta in deltas]


def loops(file):
    return [loop["line"] for loop in ext_json("repetition", file)["loops"]]


def test_interleaved_streams_without_roles_are_told_apart(tmp_path):
    other = " ".join(f"{a}{b}" for a in "abcdefghijklmnop" for b in "abcdefghijklmno")
    pairs = zip(chunks("a", other), chunks("b", LOOP), strict=True)
    file = write_json(tmp_path / "log.jsonl", [chunk for pair in pairs for chunk in pair])
    assert loops(file) == [2]
    assert ext_json("repetition", file)["records"] == 2


@pytest.mark.parametrize(
    "start", [[": keepalive", ""], ["retry: 3000", ""], ["HTTP/1.1 200 OK", "server: x", ""]]
)
def test_events_are_found_behind_comments_and_headers(tmp_path, start):
    events = [f"data: {json.dumps(chunk)}" for chunk in chunks("a", LOOP)]
    assert loops(write_lines(tmp_path / "log.txt", start + events)) == [len(start) + 1]


def test_reasoning_and_completions_are_found_in_their_rarer_places(tmp_path):
    message = {"role": "assistant", "content": "Yes.", "thinking_blocks": [{"thinking": LOOP}]}
    records = [
        {"choices": [{"message": message}]},
        {"prompt": "Why?", "reasoning": LOOP, "response": "Yes."},
        {"object": "text_completion", "choices": [{"text": LOOP}]},
    ]
    assert loops(write_json(tmp_path / "log.jsonl", records)) == [1, 2, 3]


@pytest.mark.parametrize(
    "cue",
    [
        "<|{0}.00|> {1}<|{0}.50|>",
        "Dialogue: 0,0:00:{0:02}.00,0:00:{0:02}.50,Default,,0,0,0,,{1}\n",
        "Speaker 1 (00:{0:02}): {1}\n",
    ],
)
def test_one_subtitle_with_new_times_is_a_loop_and_new_subtitles_are_none(tmp_path, cue):
    times = range(0, 60, 2)
    same = "".join(cue.format(time, "Thank you all.") for time in times)
    different = "".join(
        cue.format(time, f"Thank you, {chr(0x430 + time // 2) * 2}.") for time in times
    )
    records = [{"prompt": "Transcribe.", "completion": text} for text in (same, different)]
    assert loops(write_json(tmp_path / "log.jsonl", records)) == [1]
