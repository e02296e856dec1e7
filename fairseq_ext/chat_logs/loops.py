"""The loops of a chat: within one turn, and of an agent that makes the same calls turn after turn.

A *round* is the few turns with tool calls that such an agent repeats.
"""

from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple

from fairseq_ext.chat_logs.exchanges import Exchange
from fairseq_ext.chat_logs.messages import Message, call_keys, call_texts, parts_of
from fairseq_ext.repeats.loops import loop_start

EQUAL_CALLS = 8  # So many in one turn are a loop.
ROUNDS_WITH_SAME_RESULTS = 10
ROUNDS_WITH_ANY_RESULTS = 20
LONGEST_ROUND = 4  # Turns.


class TurnLoop(NamedTuple):
    """Where a turn starts to loop."""

    part: str
    """A key of `parts_of`."""
    start: int
    """The character of that part."""


def first_loop(message: Message) -> TurnLoop | None:
    """Find the first loop within one turn."""
    for part, text in parts_of(message).items():
        start = _loop_start_in_calls(message) if part == "tool calls" else loop_start(text)
        if start is not None:
            return TurnLoop(part, start)
    return None


def _loop_start_in_calls(message: Message) -> int | None:
    """Find a call that is made again and again, or a loop within the arguments of one.

    Each call is read alone, since different calls may be much alike. Its arguments must go round,
    since those of an edit rightly hold one passage twice.
    """
    keys = call_keys(message)
    counts = Counter(keys)
    seen = set()
    offset = 0
    for key, text in zip(keys, call_texts(message), strict=True):
        if key in seen and counts[key] >= EQUAL_CALLS:
            return offset
        start = loop_start(text, cycles_only=True)
        if start is not None:
            return offset + start
        seen.add(key)
        offset += len(text) + len("\n")
    return None


class CallLoop(NamedTuple):
    """The turn at which an agent first repeats itself, in a streak that proves to be a loop."""

    line: int
    answer: int
    """Which turn of the assistant it is in its record, counted from 1."""
    calls: str


class _Step(NamedTuple):
    """A turn with tool calls. It holds hashes, since a log may have many agents at work."""

    calls: int
    results: int | None
    """What the tools returned just before it, if the log says."""


@dataclass
class _Streak:
    """The latest steps that each repeat the one a round before."""

    start: CallLoop
    round_length: int
    steps: int = 0
    steps_with_same_results: int = 0

    def add(self, step: _Step, round_before: _Step) -> None:
        self.steps += 1
        if step.results is not None and step.results == round_before.results:
            self.steps_with_same_results += 1
        else:
            self.steps_with_same_results = 0

    def is_loop(self) -> bool:
        """Tell whether the streak has enough rounds."""
        rounds = self.steps // self.round_length + 1  # The first round repeats none.
        if rounds >= ROUNDS_WITH_ANY_RESULTS:
            return True
        # Here the last round is missing too, since its results are not yet known.
        rounds_with_same_results = self.steps_with_same_results // self.round_length + 2
        return min(rounds, rounds_with_same_results) >= ROUNDS_WITH_SAME_RESULTS


class Agent:
    """Follows one conversation, in constant time for each turn."""

    def __init__(self) -> None:
        self.loop: CallLoop | None = None
        """The loop that the latest turn of the assistant is in."""
        self._steps: deque[_Step] = deque(maxlen=LONGEST_ROUND)
        self._streaks: dict[int, _Streak] = {}  # By the length of their round.
        self._results: list[str] = []
        self._seen_texts: set[int] = set()

    def is_calling(self) -> bool:
        """Tell whether a tool was called since the last new words."""
        return bool(self._steps)

    def last_called(self, turn: Message) -> bool:
        """Tell whether the latest calls are those of this turn."""
        return self.is_calling() and self._steps[-1].calls == _hash_calls(turn)

    def follow(self, turn: Message, line: int = 0, answer: int = 0) -> None:
        """Take in the next turn, of any role."""
        if turn["role"] == "tool":
            if "not_text" not in turn:
                self._results.append(turn["content"])
        elif turn["role"] == "assistant" and turn.get("tool_calls"):
            self._follow_calls(turn, line, answer)
        elif turn["role"] in ("user", "assistant") and turn["content"].strip():
            self._follow_words(turn["content"])

    def _follow_words(self, text: str) -> None:
        """Start afresh at a new request or reply. One more "Go on." is nothing new."""
        if hash(text) not in self._seen_texts:
            self._seen_texts.add(hash(text))
            self._steps.clear()
            self._streaks.clear()
            self.loop = None

    def _follow_calls(self, turn: Message, line: int, answer: int) -> None:
        results = hash(tuple(self._results)) if self._results else None
        step = _Step(_hash_calls(turn), results)
        loops = []
        for round_length, round_before in enumerate(reversed(self._steps), 1):
            if step.calls != round_before.calls:
                self._streaks.pop(round_length, None)
                continue
            if round_length not in self._streaks:
                start = CallLoop(line, answer, calls=parts_of(turn)["tool calls"])
                self._streaks[round_length] = _Streak(start, round_length)
            streak = self._streaks[round_length]
            streak.add(step, round_before)
            if streak.is_loop():
                loops.append(streak.start)
        if self.loop not in loops:
            self.loop = min(loops, default=None)  # The one that started first.
        self._steps.append(step)
        self._results.clear()


def _hash_calls(turn: Message) -> int:
    return hash(tuple(sorted(call_keys(turn))))


def ends_in_call_loop(turns: list[Message]) -> bool:
    """Tell whether the last turn of a conversation goes on with a loop of tool calls."""
    if not turns[-1].get("tool_calls"):
        return False
    agent = Agent()
    for turn in turns:
        agent.follow(turn)
    return agent.loop is not None


class _ConversationKey(NamedTuple):
    """What tells one of a log's interleaved conversations from the others."""

    kind: str
    """`after` the response with an id, a `session` with a name, or the hash of a `request`."""
    value: str | int


class CallLoopFinder:
    """Finds the loops of tool calls in a log, within each record and across records."""

    def __init__(self) -> None:
        self._agents: dict[_ConversationKey, Agent] = {}

    def add_exchange(self, exchange: Exchange, line: int) -> list[CallLoop]:
        """Return the loops that the log's next record shows, which may be known already."""
        loops = _call_loops_within(exchange, line)
        agent = self._follow_conversation(exchange, line)
        if agent is None or agent.loop is None:
            return loops
        # The loop of the last turn started in an earlier record, which is the one to name.
        return [*loops[:-1], agent.loop]

    def _follow_conversation(self, exchange: Exchange, line: int) -> Agent | None:
        """Give what is new in a record to the agent of its conversation, and return that agent."""
        turns = exchange.turns
        if exchange.custom_id is not None and not turns:
            return None  # The results of a batch have nothing to do with each other.
        key = _conversation_key(exchange)
        agent = self._agents.pop(key, None)
        if agent is None or not _goes_on(exchange, agent):
            agent = Agent()

        earlier_answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
        first_new = earlier_answers[-1] + 1 if earlier_answers else 0
        for turn in _turns_with_answer(exchange)[first_new:]:
            agent.follow(turn, line, answer=len(earlier_answers) + 1)

        if agent.is_calling():
            if not exchange.previous_id:
                self._agents[key] = agent
            if exchange.id:
                self._agents[_ConversationKey("after", exchange.id)] = agent
        return agent


def _turns_with_answer(exchange: Exchange) -> list[Message]:
    """Return the turns of the prompt, and the first answer if there is one."""
    return exchange.turns + exchange.answers[:1]


def _call_loops_within(exchange: Exchange, line: int) -> list[CallLoop]:
    """Return the loops of tool calls that one record shows by itself."""
    agent = Agent()
    loops = []
    answers = 0
    for turn in _turns_with_answer(exchange):
        if turn["role"] == "assistant":
            answers += 1
        loop_before = agent.loop
        agent.follow(turn, line, answers)
        if agent.loop is not None and agent.loop != loop_before:
            loops.append(agent.loop)
    return loops


def _conversation_key(exchange: Exchange) -> _ConversationKey:
    """Name a record's conversation, by its ids or else by its first request."""
    if exchange.previous_id:
        return _ConversationKey("after", exchange.previous_id)
    if exchange.session or not exchange.answers:
        return _ConversationKey("session", exchange.session)
    for turn in exchange.turns:
        if turn["role"] == "user":
            return _ConversationKey("request", hash(turn["content"]))
    return _ConversationKey("session", "")


def _goes_on(exchange: Exchange, agent: Agent) -> bool:
    """Tell whether a record takes up an agent's conversation, and is no fresh attempt at it."""
    turns = exchange.turns
    for turn in reversed(turns):
        if turn["role"] == "assistant":
            return agent.last_called(turn)
    if exchange.previous_id or exchange.session or not turns:
        return True
    return any(turn["role"] == "tool" for turn in turns)
