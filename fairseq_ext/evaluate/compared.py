"""Reading text that another program wrote, for `--compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fairseq_ext.chat_logs.conversations import Conversation, read_exchanges
from fairseq_ext.chat_logs.exchanges import Exchange
from fairseq_ext.chat_logs.messages import whole_text
from fairseq_ext.chat_logs.records import Record
from fairseq_ext.errors import InputError
from fairseq_ext.files.text import LineCount, clean_line


class Compared(NamedTuple):
    """One text of the file."""

    text: str
    """With its reasoning and its tool calls."""
    ended: bool = True
    prompt: Conversation | None = None
    """What it answers, if the line has that too."""
    custom_id: str | None = None


def read_compared(
    path: Path, total: int, chosen: list[int], prompts: Sequence[Conversation] = ()
) -> list[Compared]:
    """Read the `chosen` ones of `total` texts, from a file that holds all or just those.

    `prompts` are the chosen ones, against which any in the file are checked.
    """
    if not path.is_file():
        raise InputError(f"there is no file at {path}")
    entries = [_Entry(record, exchange) for record, exchange in read_exchanges(path)]
    entries.sort(key=lambda entry: entry.record.number)
    if prompts and len(entries) not in (total, len(chosen)):
        # The prompts may come from this very log, without those that are more than text.
        entries = [entry for entry in entries if entry.is_only_text]
    line_count = LineCount.of("" if entry.record.value == "" else "text" for entry in entries)
    if not (line_count.fits(total) or line_count.fits(len(chosen))):
        raise InputError(
            f"{path} has {line_count}, but {total} texts are needed; give one for each, in order, "
            "and as JSON lines if a text holds line breaks"
        )

    texts = [entry.parse() for entry in entries]
    are_batch_results = any(text.custom_id and not text.prompt for text in texts)
    if prompts and are_batch_results:
        return _match_by_id(texts, prompts, path)
    if line_count.fits(total):
        texts = [texts[index] for index in chosen]
    chosen_texts = texts[: len(chosen)]  # Blank lines may follow them.
    _check_order(chosen_texts, prompts)
    return chosen_texts


class _Entry(NamedTuple):
    """A line of the file, and the exchange that it logs unless it is bare text."""

    record: Record
    exchange: Exchange | None

    @property
    def is_only_text(self) -> bool:
        return self.exchange is None or not self.exchange.not_text

    def parse(self) -> Compared:
        exchange = self.exchange
        if exchange is None:
            return Compared(str(self.record.value))
        place = self.record.place
        if not exchange.answers:
            raise InputError(
                f"{place}: needs a 'completion', or 'messages' that end with an answer"
            )
        prompt = Conversation.from_exchange(exchange, place) if exchange.prompt else None
        return Compared(whole_text(exchange.answers[0]), exchange.ended, prompt, exchange.custom_id)


def _match_by_id(
    texts: list[Compared], prompts: Sequence[Conversation], path: Path
) -> list[Compared]:
    """Find each prompt's text among the results of a batch, which come in any order."""
    text_by_id = {str(text.custom_id): text for text in texts}
    matched = []
    for prompt in prompts:
        custom_id = str(prompt.custom_id)
        if custom_id not in text_by_id:
            raise InputError(
                f"{path} holds the results of a batch, and none has the 'custom_id' of "
                f"{prompt.place}; give that batch's requests as the prompts"
            )
        matched.append(text_by_id[custom_id])
    return matched


def _check_order(texts: list[Compared], prompts: Sequence[Conversation]) -> None:
    """Refuse a text whose own prompt is not the one in its place."""
    for text, prompt in zip(texts, prompts, strict=False):
        if text.prompt and _last_message(text.prompt) != _last_message(prompt):
            raise InputError(
                f"{text.prompt.place} answers another prompt than {prompt.place}; keep their order"
            )


def _last_message(prompt: Conversation) -> str:
    return clean_line(prompt.messages[-1]["content"])
