"""Reading text that another program wrote, for `--compare`."""

from pathlib import Path
from typing import NamedTuple

from fairseq_ext.errors import InputError
from fairseq_ext.files.text import Extent, clean_line
from fairseq_ext.hf.conversations import Conversation, conversation, parse_answer, read_records


class Compared(NamedTuple):
    text: str
    ended: bool = True
    asked: Conversation | None = None
    """The prompt, if the line has it too."""


def read_compared(path: Path, total: int, chosen: list[int]) -> list[Compared]:
    """The `chosen` ones of `total` texts. The file holds all, or just those."""
    if not path.is_file():
        raise InputError(f"there is no file at {path}")
    records = list(read_records(path))
    extent = Extent.of("" if record == "" else "text" for _, record in records)
    if not (extent.fits(total) or extent.fits(len(chosen))):
        raise InputError(
            f"{path} has {extent}, but {total} texts are needed; give one for each, in order, and "
            "as JSON lines if a text holds line breaks"
        )
    found = [
        Compared(record) if isinstance(record, str) else _parse(record, place)
        for place, record in records
    ]
    return [found[i] for i in chosen] if extent.fits(total) else found[: len(chosen)]


def check_prompts(texts: list[Compared], conversations: list[Conversation]) -> None:
    for text, ours in zip(texts, conversations, strict=True):
        asked = (clean_line(one.messages[-1]["content"]) for one in (text.asked or ours, ours))
        if text.asked and len({*asked}) > 1:
            raise InputError(
                f"{text.asked.place} answers another prompt than {ours.place}; keep their order"
            )


def _parse(record: dict, place: str) -> Compared:
    if not isinstance(ended := record.get("ended", True), bool):
        raise InputError(f"{place}: 'ended' must be true or false")
    messages = record.get("messages")
    has_message = isinstance(messages, list) and "assistant" in str(messages[-1:])
    if record.get("completion") is None and not has_message:
        raise InputError(f"{place}: needs a 'completion', or 'messages' that end with an answer")
    asked = conversation(record, place) if messages or record.get("prompt") else None
    answer = asked.answer if asked else parse_answer(record["completion"], place)
    return Compared(answer["content"] if answer else "", ended, asked)
