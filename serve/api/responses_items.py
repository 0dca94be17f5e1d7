"""Reads the items of a request to /v1/responses into messages."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from jgdn.errors import refusal, validate
from jgdn.text.history import History, Mixed, as_text, join
from serve.api.protocol import Json

# Calls of built-in tools. The model sees a function of that name, whose arguments are these fields of the item.
_BUILT_IN = {
    "apply_patch_call": ("operation",),
    "clock_call": (),
    "code_interpreter_call": ("code",),
    "computer_call": ("action", "actions"),
    "file_search_call": ("queries",),
    "image_generation_call": ("revised_prompt",),
    "local_shell_call": ("action",),
    "program": ("code",),
    "shell_call": ("action",),
    "tool_search_call": ("arguments",),
    "video_metadata_call": ("video_id", "file_id"),
    "video_read_call": ("video_id", "file_id", "start_seconds", "end_seconds"),
    "web_search_call": ("action",),
}
_CALLS = {*_BUILT_IN, "function_call", "custom_tool_call", "mcp_call"}
_OUTPUTS = {f"{kind}_output" for kind in _CALLS} | {"tool_search_output", "mcp_tool_call_output"}
# Calls that the provider ran, so that the item holds the result too.
_ANSWERED = {"code_interpreter_call", "file_search_call", "image_generation_call", "mcp_call", "web_search_call"}


class _Message(Struct):
    role: Literal["user", "assistant", "system", "developer"] | None = None


class _Call(Struct):
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    server_label: str | None = None


def qualified_name(namespace: str | None, name: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name or ""


def type_of(item: Json) -> str:
    return str(item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message"))


def read_items(history: History, items: Sequence[tuple[str, Json]]) -> None:
    """Adds items, each with its place in the request. The thinking, text and calls of a turn become one message."""
    messages = history.messages

    def turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "reasoning_content": [], "tool_calls": []})
        return messages[-1]

    def write(field: str, text: str) -> None:
        if text:
            turn()[field].append(f"\n\n{text}" if turn()[field] else text)

    def say(role: str, content: str | Mixed, **more: Any) -> None:
        messages.append({"role": role, "content": content, **more})

    for path, item in items:
        kind, content = type_of(item), item.get("content")
        if kind == "message":
            if not (role := validate(item, _Message, path).role):
                raise refusal(f"{path}.role", "user, assistant, system or developer", None)
            if role == "assistant":
                write("content", history.text(content, f"{path}.content"))
            else:
                say(role, history.content(content, f"{path}.content", "\n\n"))
        elif kind == "agent_message":  # another agent's task or report
            say("user", history.content(content, f"{path}.content"))
        elif kind == "reasoning":
            write("reasoning_content", history.text(content or item.get("summary"), f"{path}.content", "\n\n"))
        elif kind in _CALLS:
            call: _Call = validate(item, _Call, path)
            name = qualified_name(call.namespace or call.server_label, call.name or kind.removesuffix("_call"))
            turn()["tool_calls"].append({"id": call.call_id or call.id, "name": name, "arguments": _arguments(item)})
            if kind in _ANSWERED:
                say("tool", _output(history, item, path), tool_call_id=call.call_id or call.id)
        elif kind in _OUTPUTS:
            call = validate(item, _Call, path)
            say("tool", _output(history, item, path), tool_call_id=call.call_id or call.id)
        elif kind == "current_time_reminder":
            say("user", f"The current time is {as_text(item.get('current_time'))}.")
        elif kind == "item_reference":
            history.left_out[path] = "the item that it names is not stored"
        elif kind != "additional_tools":  # these join the request's tools
            history.pass_over(kind, path)


def _arguments(item: Json) -> Any:
    if item["type"] == "custom_tool_call":
        return {"input": item.get("input")}
    if item["type"] not in _BUILT_IN or item["type"] == "tool_search_call":
        return item.get("arguments")
    return {field: item[field] for field in _BUILT_IN[item["type"]] if item.get(field) is not None}


def _output(history: History, item: Json, path: str) -> str | Mixed:
    match item:
        case {"type": "function_call_output" | "custom_tool_call_output", "output": str() | list() as output}:
            return history.content(output, f"{path}.output", "\n")
        case {"output": {"type": "computer_screenshot"} as screenshot}:
            return history.content(screenshot | {"type": "input_image"}, f"{path}.output")
        case {"type": "video_read_call_output", "output": {"frames": list(frames)}}:
            shown = [_frame(history, frame, f"{path}.output.frames[{index}]") for index, frame in enumerate(frames)]
            return join(shown, "\n")
        case {"type": "image_generation_call"}:
            history.left_out[f"{path}.result"] = "a generated image is not read"
        case {"type": "tool_search_output", "tools": list(tools)}:  # the tools themselves join the request's
            return as_text([tool.get("name") for tool in tools if isinstance(tool, dict)])
        case _:
            for field in ("output", "outputs", "results", "result", "error"):
                if item.get(field) is not None:
                    return as_text(item[field])
    return as_text(item.get("status") or "")


def _frame(history: History, frame: Any, path: str) -> str | Mixed:
    frame = validate(frame, Json, path)
    image = history.content(frame | {"type": "input_image"}, path)
    return join([f"<{as_text(frame.get('timestamp_seconds'))} seconds>", image])
