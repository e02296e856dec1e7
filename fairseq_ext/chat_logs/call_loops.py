"""What a loop is for an agent: it makes the same tool calls turn after turn."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from fairseq_ext.chat_logs.exchanges import Exchange
from fairseq_ext.chat_logs.messages import Message, call_keys, parts_of

ROUNDS_WITH_SAME_RESULTS = 10
ROUNDS_WITH_ANY_RESULTS = 20
LONGEST_ROUND = 4  # Turns.


class CallLoop(NamedTuple):
    """The turn at which an agent first repeats itself, in a run that proves to be a loop."""

    line: int
    answer: int
    """Which turn of the assistant it is in its record, counted from 1."""
    calls: str


class _Step(NamedTuple):
    """A turn with tool calls. It holds hashes, since a log may have many agents at work."""

    calls: int
    results: int | None
    """What the tools returned just before it, if the log says."""


class _Run:
    """The latest steps that each repeat the one a round before."""

    def __init__(self, start: CallLoop) -> None:
        self.start = start
        self.steps = 0
        self.steps_with_same_results = 0


class Agent:
    """Follows one conversation, in constant time for each turn."""

    def __init__(self) -> None:
        self.loop: CallLoop | None = None
        """The loop that the latest turn of the assistant is in."""
        self._steps: deque[_Step] = deque(maxlen=LONGEST_ROUND)
        self._runs: dict[int, _Run] = {}  # By the length of their round.
        self._results: list[str] = []
        self._said: set[int] = set()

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
        if hash(text) not in self._said:
            self._said.add(hash(text))
            self._steps.clear()
            self._runs.clear()
            self.loop = None

    def _follow_calls(self, turn: Message, line: int, answer: int) -> None:
        results = hash(tuple(self._results)) if self._results else None
        step = _Step(_hash_calls(turn), results)
        loops = []
        for length, earlier in enumerate(reversed(self._steps), 1):
            if step.calls != earlier.calls:
                self._runs.pop(length, None)
                continue
            if length not in self._runs:
                self._runs[length] = _Run(CallLoop(line, answer, parts_of(turn)["tool calls"]))
            run = self._runs[length]
            run.steps += 1
            if step.results is not None and step.results == earlier.results:
                run.steps_with_same_results += 1
            else:
                run.steps_with_same_results = 0
            if _is_loop(run, length):
                loops.append(run.start)
        if self.loop not in loops:
            self.loop = min(loops, default=None)
        self._steps.append(step)
        self._results.clear()


def _hash_calls(turn: Message) -> int:
    return hash(tuple(sorted(call_keys(turn))))


def _is_loop(run: _Run, length: int) -> bool:
    """Tell whether a run has enough rounds.

    The first round repeats none, and the results of the last are not yet known.
    """
    rounds = run.steps // length + 1
    rounds_with_same_results = min(rounds, run.steps_with_same_results // length + 2)
    return rounds >= ROUNDS_WITH_ANY_RESULTS or rounds_with_same_results >= ROUNDS_WITH_SAME_RESULTS


def ends_in_call_loop(turns: list[Message]) -> bool:
    """Tell whether the last turn of a conversation goes on with a loop of tool calls."""
    if not turns[-1].get("tool_calls"):
        return False
    agent = Agent()
    for turn in turns:
        agent.follow(turn)
    return agent.loop is not None


class CallLoops:
    """Finds the loops of tool calls in a log, within each record and across records."""

    def __init__(self) -> None:
        self._agents: dict[tuple[str, str | int], Agent] = {}

    def find(self, exchange: Exchange, line: int) -> list[CallLoop]:
        """Return the loops that the log's next record shows, which may be known already."""
        loops = list(_loops_within(exchange, line))
        agent = self._follow(exchange, line)
        if agent is None or agent.loop is None:
            return loops
        # The loop of the last turn started in an earlier record, which is the one to name.
        return [*loops[:-1], agent.loop]

    def _follow(self, exchange: Exchange, line: int) -> Agent | None:
        """Give what is new in a record to the agent of its conversation, and return that agent."""
        if exchange.custom_id is not None and not exchange.turns:
            return None  # The results of a batch have nothing to do with each other.
        key = _conversation_key(exchange)
        agent = self._agents.pop(key, None)
        if agent is None or not _goes_on(exchange, agent):
            agent = Agent()

        turns = exchange.turns
        answered = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
        first_new = answered[-1] + 1 if answered else 0
        for turn in turns[first_new:] + exchange.answers[:1]:
            agent.follow(turn, line, len(answered) + 1)

        if agent.is_calling():
            if not exchange.previous_id:
                self._agents[key] = agent
            if exchange.id:
                self._agents["after", exchange.id] = agent
        return agent


def _loops_within(exchange: Exchange, line: int) -> Iterator[CallLoop]:
    agent = Agent()
    answers = 0
    for turn in exchange.turns + exchange.answers[:1]:
        if turn["role"] == "assistant":
            answers += 1
        before = agent.loop
        agent.follow(turn, line, answers)
        if agent.loop and agent.loop != before:
            yield agent.loop


def _conversation_key(exchange: Exchange) -> tuple[str, str | int]:
    """Tell interleaved conversations apart, by their ids or else by their first request."""
    if exchange.previous_id:
        return "after", exchange.previous_id
    if exchange.session or not exchange.answers:
        return "session", exchange.session
    for turn in exchange.turns:
        if turn["role"] == "user":
            return "request", hash(turn["content"])
    return "session", ""


def _goes_on(exchange: Exchange, agent: Agent) -> bool:
    """Tell whether a record takes up an agent's conversation, and is no fresh attempt at it."""
    turns = exchange.turns
    for turn in reversed(turns):
        if turn["role"] == "assistant":
            return agent.last_called(turn)
    if exchange.previous_id or exchange.session or not turns:
        return True
    return any(turn["role"] == "tool" for turn in turns)
