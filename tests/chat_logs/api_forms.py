"""Writing a chat template's turns in the form of each API. All text is model-written."""

import json

SYSTEM = "Be brief."
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
FUNCTION = {"name": "tide", "description": "Give the next high tide.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]


def user(text):
    return {"role": "user", "content": text}


def assistant(text="", reasoning="", arguments=None):
    turn = {"role": "assistant", "content": text}
    if reasoning:
        turn["reasoning_content"] = reasoning
    if arguments is not None:
        function = {"name": "tide", "arguments": arguments}
        turn["tool_calls"] = [{"id": "c", "type": "function", "function": function}]
    return turn


def result(text):
    return {"role": "tool", "content": text, "tool_call_id": "c"}


def _arguments(turn):
    return [call["function"]["arguments"] for call in turn.get("tool_calls", ())]


def _fragments(text):
    return [text[start : start + 7] for start in range(0, len(text), 7)]


class Chat:
    @staticmethod
    def message(turn):
        calls = [
            {"id": "c", "type": "function", "function": {"name": "tide", "arguments": text}}
            for text in map(json.dumps, _arguments(turn))
        ]
        return turn | {"tool_calls": calls or None}

    def request(self, turns):
        messages = [{"role": "system", "content": SYSTEM}, *map(self.message, turns)]
        return {"model": "m", "messages": messages, "tools": TOOLS}

    def response(self, turn):
        return {"choices": [{"message": self.message(turn), "finish_reason": "stop"}]}

    def chunks(self, turn, name="a"):
        deltas = [{"role": "assistant"}]
        for key in ("reasoning_content", "content"):
            deltas += [{key: fragment} for fragment in _fragments(turn.get(key, ""))]
        for text in map(json.dumps, _arguments(turn)):
            deltas.append({"tool_calls": [{"index": 0, "id": "c", "function": {"name": "tide"}}]})
            for fragment in _fragments(text):
                deltas.append({"tool_calls": [{"index": 0, "function": {"arguments": fragment}}]})
        choices = [[{"index": 0, "delta": delta, "finish_reason": None}] for delta in deltas]
        choices += [[{"index": 0, "delta": {}, "finish_reason": "stop"}], []]
        return [{"id": name, "object": "chat.completion.chunk", "choices": one} for one in choices]


class Responses:
    @staticmethod
    def items(turn):
        if turn["role"] == "user":
            return [{"role": "user", "content": [{"type": "input_text", "text": turn["content"]}]}]
        if turn["role"] == "tool":
            return [{"type": "function_call_output", "call_id": "c", "output": turn["content"]}]
        items = []
        if "reasoning_content" in turn:
            summary = [{"type": "summary_text", "text": turn["reasoning_content"]}]
            items.append({"type": "reasoning", "summary": summary})
        if turn["content"]:
            content = [{"type": "output_text", "text": turn["content"]}]
            items.append({"type": "message", "role": "assistant", "content": content})
        for text in map(json.dumps, _arguments(turn)):
            call = {"type": "function_call", "call_id": "c", "name": "tide", "arguments": text}
            items.append(call)
        return items

    def request(self, turns):
        items = [item for turn in turns for item in self.items(turn)]
        tools = [{"type": "function", **FUNCTION}, {"type": "web_search"}]
        return {"model": "m", "instructions": SYSTEM, "input": items, "tools": tools}

    def response(self, turn):
        return {"object": "response", "status": "completed", "output": self.items(turn)}

    def chunks(self, turn):
        empty = {"object": "response", "status": "in_progress", "output": []}
        events = [{"type": "response.created", "response": empty}]
        for index, item in enumerate(self.items(turn)):
            if item["type"] == "reasoning":
                kind = "reasoning_summary_text"
                text = turn["reasoning_content"]
            elif item["type"] == "message":
                kind = "output_text"
                text = turn["content"]
            else:
                kind = "function_call_arguments"
                text = item["arguments"]
            opened = item | {"summary": [], "content": [], "arguments": ""}
            own = [{"type": "response.output_item.added", "item": opened}]
            own += [
                {"type": f"response.{kind}.delta", "delta": fragment}
                for fragment in _fragments(text)
            ]
            events += [event | {"output_index": index} for event in own]
        return [*events, {"type": "response.completed", "response": self.response(turn)}]


class Anthropic:
    @staticmethod
    def message(turn):
        blocks = []
        if "reasoning_content" in turn:
            blocks.append({"type": "thinking", "thinking": turn["reasoning_content"]})
        if turn["content"]:
            blocks.append({"type": "text", "text": turn["content"]})
        for arguments in _arguments(turn):
            blocks.append({"type": "tool_use", "id": "c", "name": "tide", "input": arguments})
        if turn["role"] == "tool":
            return user([{"type": "tool_result", "tool_use_id": "c", "content": blocks}])
        return {"role": turn["role"], "content": blocks}

    def request(self, turns):
        tool = {"name": "tide", "description": FUNCTION["description"], "input_schema": SCHEMA}
        system = [{"type": "text", "text": SYSTEM}]
        return {"system": system, "messages": list(map(self.message, turns)), "tools": [tool]}

    def response(self, turn):
        return {"type": "message", "stop_reason": "end_turn"} | self.message(turn)

    def chunks(self, turn):
        events = [{"type": "message_start", "message": self.response(assistant())}]
        events.append({"type": "ping"})
        for index, block in enumerate(self.message(turn)["content"]):
            if block["type"] == "tool_use":
                key = "partial_json"
                text = json.dumps(block["input"])
                opened = {"input": {}}
            else:
                key = block["type"]
                text = block[block["type"]]
                opened = {block["type"]: ""}
            own = [{"type": "content_block_start", "content_block": block | opened}]
            own += [
                {"type": "content_block_delta", "delta": {key: one}} for one in _fragments(text)
            ]
            events += [event | {"index": index} for event in own]
        events.append({"type": "message_delta", "delta": {"stop_reason": "end_turn"}})
        return [*events, {"type": "message_stop"}]


class Ollama:
    @staticmethod
    def message(turn):
        message = {"role": turn["role"], "content": turn["content"]}
        if "reasoning_content" in turn:
            message["thinking"] = turn["reasoning_content"]
        for arguments in _arguments(turn):
            message["tool_calls"] = [{"function": {"name": "tide", "arguments": arguments}}]
        return message

    def request(self, turns):
        messages = [{"role": "system", "content": SYSTEM}, *map(self.message, turns)]
        return {"model": "m", "messages": messages, "tools": TOOLS}

    def response(self, turn):
        return {"model": "m", "message": self.message(turn), "done": True, "done_reason": "stop"}

    def chunks(self, turn):
        turns = [
            assistant("", fragment) for fragment in _fragments(turn.get("reasoning_content", ""))
        ]
        turns += map(assistant, _fragments(turn["content"]))
        turns += [assistant(arguments=arguments) for arguments in _arguments(turn)]
        chunks = [self.response(one) | {"done": False, "done_reason": None} for one in turns]
        return [*chunks, self.response(assistant())]


APIS = {"chat": Chat(), "responses": Responses(), "anthropic": Anthropic(), "ollama": Ollama()}


def logged(api, turns):
    """The record of a request and its response, which is the last turn."""
    return {"request": api.request(turns[:-1]), "response": api.response(turns[-1])}


def server_sent(chunks):
    lines = []
    for chunk in chunks:
        if "type" in chunk:
            lines.append(f"event: {chunk['type']}")
        lines += [f"data: {json.dumps(chunk)}", ""]
    return "\n".join([*lines, "data: [DONE]", ""])
