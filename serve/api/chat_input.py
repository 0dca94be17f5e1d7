"""Translates a request to /v1/chat/completions into a `Conversation`.

Cursor sends this route the tools of the other two dialects, Anthropic's blocks, and at times a Responses `input`.
"""

from typing import Any

from jgdn.errors import validate
from jgdn.text.builder import Conversation
from jgdn.text.formats import ToolFields, function_entry
from jgdn.text.history import History
from serve.api import responses_input
from serve.api.protocol import Json


def conversation(fields: Json) -> Conversation:
    if "input" in fields and "messages" not in fields:
        return responses_input.conversation(validate(fields, responses_input.Body), fields)[0]
    history = History()
    history.add_system(fields.get("system"), "system")
    history.extend(fields.get("messages", ()))
    tools = [_nested(tool) for tool in tools] if isinstance(tools := fields.get("tools", []), list) else tools
    use = validate(fields | {"tools": tools} | _choice(fields.get("tool_choice")), ToolFields).use
    return Conversation(history.messages, tools, use, left_out=history.left_out, refuse="question")


def _nested(tool: Any) -> Any:
    """A tool with its fields in `function`. One that is not understood stays as it is, to be refused by name."""
    match tool:
        case {"function": _}:
            return tool
        case {"type": "custom", "custom": dict(flat)} | ({"type": "custom"} as flat) if "input_schema" not in flat:
            grammar = flat.get("format") or {}
            grammar = grammar.get("grammar", grammar) if isinstance(grammar, dict) else None
            description = responses_input.described(flat.get("description"), grammar)
            return function_entry(flat.get("name", ""), description, responses_input.FREE_TEXT)
        case {"name": name} if tool.get("type") in (None, "function", "custom"):
            entry = function_entry(name, tool.get("description"), tool.get("parameters", tool.get("input_schema")))
            entry["function"] |= {"strict": True} if tool.get("strict") else {}
            return entry
    return tool


def _choice(choice: Any) -> Json:
    match choice:
        case {"type": "auto" | "none" | "any" as mode}:
            parallel = {"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {}
            return {"tool_choice": mode.replace("any", "required"), **parallel}
        case {"name": name} | {"custom": {"name": name}}:
            return {"tool_choice": {"function": {"name": name}}}
        case {"allowed_tools": {"tools": list(tools)} as allowed}:
            return {"tool_choice": {"allowed_tools": allowed | {"tools": list(map(_nested, tools))}}}
    return {}
