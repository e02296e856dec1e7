"""Reading a log in which each chunk of a streamed response may be a record of its own."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fairseq_ext.chat_logs.apis.chunks import CHAT, OLLAMA, join_chunks, streaming_api
from fairseq_ext.chat_logs.fields import Fields, object_at, objects_at, text_at
from fairseq_ext.chat_logs.records import Record, read_records

_WRAPPERS = ("response", "chunk", "event", "data")
"""The keys under which a record may keep a chunk."""
_REQUEST_KEYS = ("custom_id", "request_id", "request", "prompt", "messages")
"""The keys by which a record may say to which request its chunk belongs."""
_WHOLE_RESPONSE = ""
"""In place of a choice's index, for the APIs that have no choices."""
_FIRST_EVENTS = ("message_start", "response.created")
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")


def read_log(path: Path, exact: bool = False) -> Iterator[Record]:
    """Read a log's records, with one record for all the chunks of each streamed response.

    A stream that was broken off may come last, since more of it could have followed.

    Args:
        exact: keep the white space of plain text.
    """
    streams = _OpenStreams()
    for record in read_records(path, exact):
        chunk = _find_chunk(record)
        if chunk is None:
            yield from streams.close_ended()
            yield record
        else:
            yield from streams.add(chunk)
    yield from streams.close_all()


class _Chunk(NamedTuple):
    """A chunk of a streamed response, and where the log has it."""

    number: int
    place: str
    record: Fields
    """The whole record, which may hold the request too."""
    fields: Fields
    """The chunk itself."""


def _find_chunk(record: Record) -> _Chunk | None:
    """Return the chunk that a record is or holds, if any."""
    if isinstance(record.value, str):
        return None
    wrapped = [object_at(record.value, key) for key in _WRAPPERS]
    for fields in [record.value, *wrapped]:
        if fields and streaming_api(fields):
            return _Chunk(record.number, record.place, record.value, fields)
    return None


def _stream_key(chunk: _Chunk) -> str:
    """Name the response that a chunk belongs to, since those of a server's log are interleaved."""
    api = streaming_api(chunk.fields)
    name = text_at(chunk.fields, "id" if api == CHAT else "model")
    request = [chunk.record.get(key) for key in _REQUEST_KEYS]
    return repr([api, name, request])


class _Stream:
    """The chunks of one response, so far."""

    def __init__(self, first: _Chunk) -> None:
        self.first = first
        self.adopted: dict[str, _Chunk] = {}
        """The chunks that it has taken though they have another id, by their own keys."""
        self._chunks: list[Fields] = []
        self._finished_choices: dict[str, bool] = {}  # By their index.

    def add(self, chunk: Fields) -> None:
        self._chunks.append(chunk)
        for choice in objects_at(chunk, "choices"):
            index = str(choice.get("index"))
            if choice.get("finish_reason"):
                self._finished_choices[index] = True
            else:
                self._finished_choices.setdefault(index, False)
        if chunk.get("done") is True or chunk.get("type") in _LAST_EVENTS:
            self._finished_choices[_WHOLE_RESPONSE] = True

    def has_ended(self) -> bool:
        return bool(self._finished_choices) and all(self._finished_choices.values())

    def is_continued_by(self, chunk: Fields) -> bool:
        """Tell whether a chunk goes on with this response, and does not start the next."""
        if streaming_api(chunk) != CHAT:
            return not self.has_ended() and chunk.get("type") not in _FIRST_EVENTS
        # Counts of tokens may follow a choice's end, but nothing that the model wrote.
        for choice in objects_at(chunk, "choices"):
            is_finished = self._finished_choices.get(str(choice.get("index")))
            if is_finished and _has_writing(choice):
                return False
        return True

    def can_adopt(self, chunk: Fields) -> bool:
        """Tell whether a chunk goes on with this response, whose server gives each a new id."""
        choices = objects_at(chunk, "choices")
        if not choices or any("delta" not in choice for choice in choices):
            return False
        opens_a_turn = any(object_at(choice, "delta").get("role") for choice in choices)
        if opens_a_turn or self.has_ended() or self._keeps_its_id():
            return False
        return streaming_api(self._chunks[0]) == CHAT

    def _keeps_its_id(self) -> bool:
        if len(self._chunks) < 2:
            return False
        return self._chunks[-2].get("id") == self._chunks[-1].get("id")

    def as_record(self) -> Record:
        """Return the record of the first chunk, with the whole response in it."""
        fields = self.first.record
        is_whole_already = len(self._chunks) == 1 and _could_be_whole(self._chunks[0])
        if not is_whole_already:
            fields = fields | {"response": join_chunks(self._chunks)}
        return Record(self.first.number, self.first.place, fields)


def _has_writing(choice: Fields) -> bool:
    """Tell whether a chunk's choice holds anything that the model wrote."""
    if choice.get("text"):
        return True
    delta = object_at(choice, "delta")
    return any(value for key, value in delta.items() if key != "role")


def _could_be_whole(chunk: Fields) -> bool:
    """Tell whether a chunk has the form that its API also gives a response that is not streamed."""
    return streaming_api(chunk) == OLLAMA or chunk.get("object") == "text_completion"


class _OpenStreams:
    """The responses of a log of which more chunks may follow."""

    def __init__(self) -> None:
        self._streams: dict[str, _Stream] = {}
        self._ended_keys: list[str] = []  # Their counts of tokens may still follow.
        self._latest_key = ""

    def add(self, chunk: _Chunk) -> list[Record]:
        """Give a chunk to its stream. Return the records of the streams that it shows are over."""
        key = self._choose_stream(chunk)
        closed = []
        if key in self._streams and not self._streams[key].is_continued_by(chunk.fields):
            closed.append(self._streams.pop(key).as_record())
        if key not in self._streams:
            closed += self.close_ended()
        if chunk.fields.get("type") != "ping":
            stream = self._append(key, chunk)
            self._latest_key = key
            if stream.has_ended():
                self._ended_keys.append(key)
        return closed

    def close_ended(self) -> list[Record]:
        """Take out the streams that have come to their end, and return their records."""
        closed = []
        for key in self._ended_keys:
            if key in self._streams and self._streams[key].has_ended():
                closed.append(self._streams.pop(key).as_record())
        self._ended_keys.clear()
        return closed

    def close_all(self) -> Iterator[Record]:
        """Yield the records of all the streams that are left at the end of the log."""
        for stream in self._streams.values():
            yield stream.as_record()

    def _choose_stream(self, chunk: _Chunk) -> str:
        """Return the key of a chunk's stream: its own, or that of the latest if that adopts it."""
        key = _stream_key(chunk)
        latest = self._streams.get(self._latest_key)
        # An id that comes twice shows that the ids name responses, and not chunks.
        if key in self._streams and self._streams[key].adopted:
            self._undo_adoptions(key)
        elif latest is not None and key in latest.adopted:
            self._undo_adoptions(self._latest_key)
        elif latest is not None and key not in self._streams and latest.can_adopt(chunk.fields):
            latest.adopted[key] = chunk
            return self._latest_key
        return key

    def _undo_adoptions(self, key: str) -> None:
        """Give a stream of its own to each chunk that a stream has taken under another id."""
        merged = self._streams.pop(key)
        self._append(key, merged.first)
        for own_key, chunk in merged.adopted.items():
            self._append(own_key, chunk)

    def _append(self, key: str, chunk: _Chunk) -> _Stream:
        if key not in self._streams:
            self._streams[key] = _Stream(chunk)
        stream = self._streams[key]
        stream.add(chunk.fields)
        return stream
