"""Giving each request of a log its whole prompt, where a server kept the earlier turns."""

from fairseq_ext.chat_logs.exchanges import Exchange
from fairseq_ext.chat_logs.messages import Message

_LOST = "earlier turns that are not in the log"


class Histories:
    """Remembers each conversation that a later request may name by its id."""

    def __init__(self) -> None:
        self._known: dict[str, Exchange] = {}

    def restore(self, exchange: Exchange) -> Exchange:
        """Return the log's next exchange, with the turns that it only refers to."""
        if exchange.prompt is None:
            return exchange
        if earlier := self._known.get(exchange.previous_id):
            exchange = _continued(earlier, exchange)
        elif exchange.previous_id and not _opens_conversation(exchange):
            exchange = exchange._replace(not_text=(*exchange.not_text, _LOST))
        if exchange.id:
            self._known[exchange.id] = exchange
        return exchange


def _opens_conversation(exchange: Exchange) -> bool:
    """Tell whether it could be the first request to a stored conversation."""
    has_results = any(turn["role"] == "tool" for turn in exchange.turns)
    return exchange.id == exchange.previous_id and not has_results


def _continued(earlier: Exchange, exchange: Exchange) -> Exchange:
    """Put an earlier exchange before a request. Its `instructions` do not carry over."""
    history: list[Message] = earlier.own_turns + earlier.answers[:1]
    not_text = [*earlier.not_text, *exchange.not_text]
    for answer in earlier.answers[:1]:
        not_text += answer.get("not_text", ())
    return exchange._replace(
        prompt=history + exchange.own_turns, not_text=tuple(dict.fromkeys(not_text))
    )
