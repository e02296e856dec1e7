"""From conversations to a Hugging Face model's tokens, through its own chat template."""

import re
from collections.abc import Iterable
from functools import cached_property
from inspect import signature
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_ext.chat_logs.conversations import Conversation
from fairseq_ext.chat_logs.messages import (
    REASONING_KEYS,
    SYSTEM_ROLES,
    Message,
    arguments_as_object,
    arguments_as_text,
    called_functions,
    convert_arguments,
    make_turn,
    reasoning_of,
)
from fairseq_ext.errors import InputError
from fairseq_ext.extras import require
from fairseq_ext.files.display import printable
from fairseq_ext.hf.pretrained import (
    Config,
    HfTokenizer,
    Network,
    first_line_of,
    load_config,
    load_generation_config,
    load_tokenizer,
)
from fairseq_ext.models.hugging_face import max_positions

# A made-up exchange, which shows how a template behaves.
_PROBE_REQUEST = "Ready?"
_PROBE_ANSWER = "Yes"


class Example(NamedTuple):
    """The tokens of a conversation."""

    prompt: list[int]
    """What the model is given to answer."""
    context: list[int]
    """What comes before the given answer. Few templates make it differ from `prompt`."""
    answer: list[int]
    """The given answer with its end-of-turn token, or nothing."""


class Template:
    """Writes conversations as a model's tokens, and its answers as text.

    Without a chat template, a prompt is continued as it stands.
    """

    def __init__(self, tokenizer: HfTokenizer, config: Config, generation_config: Any) -> None:
        self.tokenizer = tokenizer
        self.positions = max_positions(config)
        source = str(tokenizer.chat_template)
        self._knows_developer_role = "developer" in source
        self._reasoning_keys = [key for key in REASONING_KEYS if _reads_key(source, key)]
        self._embedding_count = getattr(config.get_text_config(), "vocab_size", len(tokenizer))
        self.ends = self._find_end_tokens(generation_config)
        """The tokens that end an answer."""
        if not self.ends:
            raise InputError("this model has no token that ends a text; give it an eos_token")

    @classmethod
    def from_network(cls, network: Network, tokenizer: HfTokenizer) -> "Template":
        return cls(tokenizer, network.config, network.generation_config)

    @classmethod
    def load(cls, name: str | Path) -> "Template":
        """Load the template of a model on the hub or in a folder, without the model's weights."""
        config = load_config(name)
        return cls(load_tokenizer(name), config, load_generation_config(name, config))

    def encode(self, conversation: Conversation) -> Example:
        """Return the tokens of a conversation, and refuse one that the model cannot hold."""
        if self.tokenizer.chat_template:
            example = self._encode_chat(conversation)
        else:
            example = self._encode_continuation(conversation)

        with_first_new_token = len(example.prompt) + 1
        with_given_answer = len(example.context) + len(example.answer)
        size = max(with_first_new_token, with_given_answer)
        if size > self.positions:
            raise InputError(
                f"{conversation.place}: needs {size} tokens, but the model has {self.positions} "
                "positions; shorten or remove it"
            )
        highest_token = max(example.prompt + example.context + example.answer)
        if highest_token >= self._embedding_count:
            raise InputError(
                f"{conversation.place}: the model has no embedding for the token "
                f"{self.tokenizer.decode([highest_token])!r}; remove it, or resize the embeddings"
            )
        return example

    def encode_text(self, text: str) -> list[int]:
        """Return the tokens of a text, with no template or special tokens around it."""
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def decode_answer(self, tokens: list[int]) -> str:
        """Return the text of an answer, without the tokens that end it."""
        return self.decode([token for token in tokens if token not in self.ends])

    def check_variables(self, names: Iterable[str]) -> None:
        """Refuse a variable that the chat template does not have.

        A template ignores what it does not know, so a misspelt flag would pass unseen.
        """
        source = str(self.tokenizer.chat_template)
        for name in names:
            if name not in source:
                raise InputError(
                    f"--chat-template-kwargs: the model's chat template has no variable {name!r}"
                )

    def _encode_chat(self, conversation: Conversation) -> Example:
        answer = conversation.answer
        prompt = self._render(conversation, answer=None)
        whole = self._render(conversation, answer) if answer else []
        _check_has_tokens(prompt, conversation)
        answer_start = _common_prefix_length(prompt, whole)
        if answer and answer_start < len(prompt):
            # The template writes a finished conversation otherwise. An answer that starts with
            # another character shows the place.
            other_text = "A" if answer["content"].startswith("0") else "0"
            other_whole = self._render(conversation, make_turn("assistant", other_text))
            answer_start = _common_prefix_length(other_whole, whole)
        return self._cut_out_answer(prompt, whole, answer_start)

    def _encode_continuation(self, conversation: Conversation) -> Example:
        """Encode a prompt that its answer simply continues, for a model without a chat template."""
        text = conversation.prompt
        if not isinstance(text, str):
            raise InputError(
                f"{conversation.place}: this model has no chat template, so it cannot read "
                "messages; give a 'prompt' as text, or take an instruction-tuned model"
            )
        bare = self.encode_text(text)
        with_special_tokens = self.tokenizer.encode(text, verbose=False)
        # A special token before the text is kept, but not an end-of-text after it.
        opening = with_special_tokens[:1]
        if opening == bare[:1]:
            opening = []
        prompt = opening + bare
        _check_has_tokens(prompt, conversation)
        whole = []
        if conversation.answer:
            continued = text + conversation.answer.get("content", "")
            whole = [*opening, *self.encode_text(continued), self.ends[0]]
        return self._cut_out_answer(prompt, whole, _common_prefix_length(prompt, whole))

    def _cut_out_answer(self, prompt: list[int], whole: list[int], answer_start: int) -> Example:
        """Part the tokens of a `whole` conversation, if there are any, into context and answer."""
        answer_start = max(answer_start, 1)  # Nothing predicts the first token.
        # A template may go on after the turn, as with a line feed, which no model is asked for.
        answer = []
        for token in whole[answer_start:]:
            answer.append(token)
            if token in self.ends:
                break
        return Example(prompt, whole[:answer_start], answer)

    def _render(self, conversation: Conversation, answer: Message | None) -> list[int]:
        """Return the tokens of a conversation, with an answer or else ready for one."""
        turns = list(conversation.messages)
        if answer:
            turns.append(answer)
        turns = [self._in_own_terms(turn) for turn in turns]
        turns = self._join_system_prompts(turns)
        opens_answer = not answer
        try:
            return self._render_tool_calls(conversation, turns, opens_answer)
        except InputError:
            # That of gpt-oss refuses reasoning and content together before a tool call.
            folded = [self._fold_content_into_reasoning(turn) for turn in turns]
            if folded == turns:
                raise
            return self._render_tool_calls(conversation, folded, opens_answer)

    def _in_own_terms(self, turn: Message) -> Message:
        """Name a turn's role and reasoning as the template does, or it would drop them unseen."""
        if turn["role"] == "developer" and not self._knows_developer_role:
            turn = turn | {"role": "system"}
        reasoning = reasoning_of(turn)
        if reasoning:
            turn = self._with_reasoning(turn, reasoning)
        return turn

    def _with_reasoning(self, turn: Message, reasoning: str) -> Message:
        return turn | dict.fromkeys(self._reasoning_keys, reasoning)

    def _fold_content_into_reasoning(self, turn: Message) -> Message:
        """Move what a turn says before its tool calls to the end of its reasoning."""
        reasoning = reasoning_of(turn)
        if not (self._reasoning_keys and reasoning and turn.get("tool_calls")):
            return turn
        both = f"{reasoning}\n\n{turn['content']}".rstrip()
        return self._with_reasoning(turn, both) | {"content": ""}

    def _join_system_prompts(self, turns: list[Message]) -> list[Message]:
        """Join the system prompts that open a conversation, if the template takes only one."""
        opening = list(takewhile(lambda turn: turn["role"] in SYSTEM_ROLES, turns))
        if len(opening) < 2 or self._takes_several_system_prompts:
            return turns
        joined = "\n\n".join(turn["content"] for turn in opening)
        return [make_turn("system", joined), *turns[len(opening) :]]

    @cached_property
    def _takes_several_system_prompts(self) -> bool:
        turns = [
            make_turn("system", "First."),
            make_turn("system", "Second."),
            make_turn("user", _PROBE_REQUEST),
        ]
        try:
            tokens = self._apply_template(Conversation("", turns), turns, opens_answer=True)
        except InputError:
            return False
        text = self.decode(tokens)
        return "First." in text and "Second." in text

    def _render_tool_calls(
        self, conversation: Conversation, turns: list[Message], opens_answer: bool
    ) -> list[int]:
        """Apply the template with tool arguments in the form that it needs.

        Most templates want objects. The rest fail, or print them as Python.
        """
        if not any(turn.get("tool_calls") for turn in turns):
            return self._apply_template(conversation, turns, opens_answer)
        with_objects = [convert_arguments(turn, arguments_as_object) for turn in turns]
        try:
            tokens = self._apply_template(conversation, with_objects, opens_answer)
        except InputError:
            pass
        else:
            if not _shows_arguments_as_python(self.decode(tokens), with_objects):
                return tokens
        with_texts = [convert_arguments(turn, arguments_as_text) for turn in turns]
        return self._apply_template(conversation, with_texts, opens_answer)

    def _apply_template(
        self, conversation: Conversation, turns: list[Message], opens_answer: bool
    ) -> list[int]:
        """Call `apply_chat_template` on the turns, with the conversation's tools and variables."""
        variables = conversation.template_kwargs
        if variables:
            self._check_no_options(conversation)
        try:
            return self.tokenizer.apply_chat_template(
                turns,
                conversation.tools,
                add_generation_prompt=opens_answer,
                return_dict=False,
                **variables,
            )
        except (require("jinja2", "hf").TemplateError, TypeError, ValueError) as error:
            cause = printable(first_line_of(error))
            raise InputError(
                f"{conversation.place}: the model's chat template refuses it: {cause}"
            ) from None

    def _check_no_options(self, conversation: Conversation) -> None:
        """Refuse a variable that `apply_chat_template` would take for one of its own options."""
        options = set(signature(self.tokenizer.apply_chat_template).parameters)
        options.discard("documents")  # It hands this one on to the template.
        clashes = options.intersection(conversation.template_kwargs)
        if clashes:
            raise InputError(
                f"{conversation.place}: '{min(clashes)}' is no variable of a chat template; remove "
                "it from chat_template_kwargs"
            )

    def _find_end_tokens(self, generation_config: Any) -> tuple[int, ...]:
        """Return the template's end of a turn, the end-of-text and the config's ends, each once."""
        configured = getattr(generation_config, "eos_token_id", None)
        if not isinstance(configured, list):
            configured = [configured]
        ends = []
        for token in [self._find_end_of_turn(), self.tokenizer.eos_token_id, *configured]:
            if token is not None and token not in ends:
                ends.append(token)
        return tuple(ends)

    def _find_end_of_turn(self) -> int | None:
        """Find the added token with which the template closes an answer. No config need list it."""
        if not self.tokenizer.chat_template:
            return None
        probe = Conversation("a request and its answer", _PROBE_REQUEST)
        text = self.tokenizer.decode(self._render(probe, make_turn("assistant", _PROBE_ANSWER)))
        if _PROBE_ANSWER not in text:
            return None
        after_answer = text.rpartition(_PROBE_ANSWER)[2]
        added_tokens = self.tokenizer.added_tokens_decoder
        for token in self.encode_text(after_answer):
            if token in added_tokens and added_tokens[token].content.strip():
                return token
        return None


def _reads_key(source: str, key: str) -> bool:
    """Tell whether a template's source looks a key up in any object."""
    return re.search(rf"[.'\"]{key}\b", source) is not None


def _check_has_tokens(prompt: list[int], conversation: Conversation) -> None:
    if not prompt:
        raise InputError(f"{conversation.place}: the prompt has no tokens")


def _shows_arguments_as_python(text: str, turns: list[Message]) -> bool:
    """Tell whether a text holds the arguments of a tool call as Python prints a dict."""
    for turn in turns:
        for function in called_functions(turn):
            arguments = function.get("arguments")
            if arguments and isinstance(arguments, dict) and str(arguments) in text:
                return True
    return False


def _common_prefix_length(first: list[int], second: list[int]) -> int:
    length = 0
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        length += 1
    return length
