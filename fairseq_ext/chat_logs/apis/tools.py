"""Tools, their calls and their results, in the form that chat templates take."""

from typing import Any

from fairseq_ext.chat_logs.fields import Fields, object_at, objects_at, text_at, without_nulls

# OpenAI's custom tools take free text, which a template knows only as an argument.
_FREE_TEXT_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}


def tool_call(name: str, arguments: Any, call_id: Any = None) -> Fields:
    """Make one entry of a message's `tool_calls`."""
    if arguments is None:
        arguments = {}
    function = {"name": name, "arguments": arguments}
    return without_nulls({"id": call_id, "type": "function", "function": function})


def custom_call(custom: Fields, call_id: Any) -> Fields:
    """Make an entry of `tool_calls` from the `name` and `input` of a call to a custom tool."""
    return tool_call(text_at(custom, "name"), {"input": text_at(custom, "input")}, call_id)


def tool_result(content: Any, call_id: Any) -> Fields:
    """Make the message that holds what a tool returned."""
    message = {"role": "tool", "content": content or "", "tool_call_id": call_id}
    return without_nulls(message)


def function_tools(tools: list[Any]) -> list[Any]:
    """Convert a request's tools to functions.

    Those that are built into a provider's models, such as a web search, have no schema that
    another model could be shown, so they are left out.
    """
    functions = []
    for tool in tools:
        if not isinstance(tool, dict) or "function" in tool:
            functions.append(tool)
        elif "input_schema" in tool:
            functions.append(_function_tool(tool, tool["input_schema"]))
        elif tool.get("type") == "function":
            functions.append(_function_tool(tool, tool.get("parameters")))
        elif tool.get("type") == "custom":
            functions.append(_function_tool(object_at(tool, "custom") or tool, _FREE_TEXT_SCHEMA))
        elif tool.get("type") == "namespace":
            functions += function_tools(objects_at(tool, "tools"))
        elif "type" not in tool or tool.keys() >= {"name", "parameters"}:
            functions.append(tool)
    return functions


def _function_tool(tool: Fields, schema: Any) -> Fields:
    function = {
        "name": text_at(tool, "name"),
        "description": text_at(tool, "description"),
        "parameters": schema or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": function}
