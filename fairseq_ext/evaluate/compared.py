"""Reading text that another program wrote, for `--compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fairseq_ext.chat_logs.conversations import Conversation, read_exchanges
from fairseq_ext.chat_logs.exchanges import Exchange
from fairseq_ext.chat_logs.messages import whole_text
from fairseq_ext.chat_logs.records import Record
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import Extent, clean_line


class Compared(NamedTuple):
    text: str
    """With its reasoning and its tool calls."""
    ended: bool = True
    asked: Conversation | None = None
    """The prompt, if the line has it too."""
    custom_id: str | None = None


def read_compared(
    path: Path, total: int, chosen: list[int], prompts: Sequence[Conversation] = ()
) -> list[Compared]:
    """The `chosen` ones of `total` texts. The file holds all, or just those.

    `prompts` are the chosen ones, against which any in the file are checked.
    """
    if not path.is_file():
        raise InputError(f"there is no file at {path}")
    records = sorted(read_exchanges(path), key=lambda pair: pair[0].number)
    if prompts and len(records) not in (total, len(chosen)):
        # The prompts may come from this very log, without those that are more than text.
        records = [(record, one) for record, one in records if not (one and one.not_text)]
    extent = Extent.of("" if record.value == "" else "text" for record, _ in records)
    if not (extent.fits(total) or extent.fits(len(chosen))):
        raise InputError(
            f"{path} has {extent}, but {total} texts are needed; give one for each, in order, and "
            "as JSON lines if a text holds line breaks"
        )
    found = [_parse(record, exchange) for record, exchange in records]
    if prompts and any(one.custom_id and not one.asked for one in found):
        return _by_id(found, prompts, path)
    found = [found[i] for i in chosen] if extent.fits(total) else found[: len(chosen)]
    for text, ours in zip(found, prompts, strict=False):
        asked = (clean_line(one.messages[-1]["content"]) for one in (text.asked or ours, ours))
        if text.asked and len({*asked}) > 1:
            raise InputError(
                f"{text.asked.place} answers another prompt than {ours.place}; keep their order"
            )
    return found


def _by_id(found: list[Compared], prompts: Sequence[Conversation], path: Path) -> list[Compared]:
    """The results of a batch come in any order."""
    results = {str(one.custom_id): one for one in found}
    if lost := next((one for one in prompts if str(one.custom_id) not in results), None):
        raise InputError(
            f"{path} holds the results of a batch, and none has the 'custom_id' of {lost.place}; "
            "give that batch's requests as the prompts"
        )
    return [results[str(one.custom_id)] for one in prompts]


def _parse(record: Record, exchange: Exchange | None) -> Compared:
    if exchange is None:
        return Compared(str(record.value))
    place = record.place
    if not exchange.answers:
        raise InputError(f"{place}: needs a 'completion', or 'messages' that end with an answer")
    asked = Conversation.of(exchange, place) if exchange.prompt else None
    return Compared(whole_text(exchange.answers[0]), exchange.ended, asked, exchange.custom_id)
