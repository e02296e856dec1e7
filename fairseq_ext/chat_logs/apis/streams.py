"""Reading a log in which each chunk of a streamed response may be a record of its own."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fairseq_ext.chat_logs.apis.chunks import CHAT, OLLAMA, join_chunks, streaming_api
from fairseq_ext.chat_logs.apis.fields import Fields, object_at, objects_at, text_at
from fairseq_ext.chat_logs.records import Record, read_records

_WRAPPERS = ("response", "chunk", "event", "data")
_OWNERS = ("custom_id", "request_id", "request", "prompt", "messages")
_FIRST_EVENTS = ("message_start", "response.created")
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")


@dataclass
class _Stream:
    """The chunks of one response, so far."""

    number: int
    place: str
    first: Fields
    """The record of the first chunk, which may hold the request too."""
    chunks: list[Fields] = field(default_factory=list)
    finished: dict[str, bool] = field(default_factory=dict)
    """For the index of each choice."""
    guests: dict[str, Record] = field(default_factory=dict)
    """The records of the chunks that it has taken under another id, by their own keys."""

    def add(self, chunk: Fields) -> None:
        self.chunks.append(chunk)
        for choice in objects_at(chunk, "choices"):
            index = str(choice.get("index"))
            self.finished[index] = self.finished.get(index) or bool(choice.get("finish_reason"))
        if chunk.get("done") is True or chunk.get("type") in _LAST_EVENTS:
            self.finished[""] = True

    def has_ended(self) -> bool:
        return bool(self.finished) and all(self.finished.values())

    def takes(self, chunk: Fields) -> bool:
        """Tell whether a chunk goes on with this response, and does not start the next."""
        if streaming_api(chunk) != CHAT:
            return not self.has_ended() and chunk.get("type") not in _FIRST_EVENTS
        # Counts of tokens may follow a choice's end, but nothing that the model wrote.
        for choice in objects_at(chunk, "choices"):
            written = [value for key, value in object_at(choice, "delta").items() if key != "role"]
            if self.finished.get(str(choice.get("index"))) and (any(written) or choice.get("text")):
                return False
        return True

    def takes_under_another_id(self, chunk: Fields) -> bool:
        """Tell whether a chunk goes on with this response, whose server gives each a new id."""
        choices = objects_at(chunk, "choices")
        if not choices or any("delta" not in choice for choice in choices):
            return False
        if any(object_at(choice, "delta").get("role") for choice in choices):
            return False
        ids = [one.get("id") for one in self.chunks[-2:]]
        keeps_its_id = len(ids) == 2 and ids[0] == ids[1]
        return streaming_api(self.chunks[0]) == CHAT and not keeps_its_id and not self.has_ended()

    def record(self) -> Record:
        if len(self.chunks) == 1 and _could_be_whole(self.chunks[0]):
            return Record(self.number, self.place, self.first)
        return Record(self.number, self.place, self.first | {"response": join_chunks(self.chunks)})


def read_log(path: Path, exact: bool = False) -> Iterator[Record]:
    """Read a log's records, with one record for all the chunks of each streamed response.

    A stream that was broken off may come last, since more of it could have followed.

    Args:
        exact: keep the white space of plain text.
    """
    streams: dict[str, _Stream] = {}
    ended: list[str] = []  # Their counts of tokens may still follow.
    latest = ""
    for record in read_records(path, exact):
        fields = record.value if isinstance(record.value, dict) else {}
        chunk = _chunk_of(fields)
        key = _stream_key(fields, chunk) if chunk else ""
        # An id that comes twice shows that the ids name responses, and not chunks.
        if key in streams and streams[key].guests:
            _part_from_guests(streams, key)
        elif latest in streams and key in streams[latest].guests:
            _part_from_guests(streams, latest)
        if (
            key not in streams
            and latest in streams
            and streams[latest].takes_under_another_id(chunk)
        ):
            streams[latest].guests[key] = record
            key = latest
        if key in streams and not streams[key].takes(chunk):
            yield streams.pop(key).record()
        if key not in streams:
            for other in ended:
                if other in streams and streams[other].has_ended():
                    yield streams.pop(other).record()
            ended.clear()
        if not chunk:
            yield record
        elif chunk.get("type") != "ping":
            stream = streams.setdefault(key, _Stream(record.number, record.place, fields))
            stream.add(chunk)
            latest = key
            if stream.has_ended():
                ended.append(key)
    for stream in streams.values():
        yield stream.record()


def _part_from_guests(streams: dict[str, _Stream], host: str) -> None:
    """Give a stream of its own to each chunk that the `host` has taken under another id."""
    merged = streams[host]
    records = {host: Record(merged.number, merged.place, merged.first)} | merged.guests
    del streams[host]
    for key, record in records.items():
        assert isinstance(record.value, dict)
        stream = streams.setdefault(key, _Stream(record.number, record.place, record.value))
        stream.add(_chunk_of(record.value))


def _chunk_of(record: Fields) -> Fields:
    """Return the chunk that a record is or holds, or else an empty object."""
    candidates = [record, *(object_at(record, key) for key in _WRAPPERS)]
    return next((one for one in candidates if one and streaming_api(one)), {})


def _stream_key(record: Fields, chunk: Fields) -> str:
    """Name the response that a chunk belongs to, since those of a server's log are interleaved."""
    api = streaming_api(chunk)
    name = text_at(chunk, "id" if api == CHAT else "model")
    return repr([api, name, *map(record.get, _OWNERS)])


def _could_be_whole(chunk: Fields) -> bool:
    """Tell whether a chunk has the form that its API also gives a response that is not streamed."""
    return streaming_api(chunk) == OLLAMA or chunk.get("object") == "text_completion"
