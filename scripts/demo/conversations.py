"""Chats derived mechanically from documented functions. They teach the format: think, answer, stop."""

import ast
import json
import random
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from jgdn.checkpoint.locate import DEMO

TEMPLATE = DEMO / "chat_template.jinja"
SYSTEM_PROMPTS = ["You are a helpful assistant.", "You write Python.", "Be brief.", "Answer with code."]
QUESTIONS = ["{summary}", "{summary}", "{lower}", "Write a function to {lower}", "How do I {bare}?", "Write {name}."]
JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}

Message = dict[str, Any]


@dataclass(frozen=True)
class Function:
    name: str
    summary: str  # the docstring's first paragraph, on one line
    arguments: list[str]
    code: str  # without the docstring


def functions(source: str) -> Iterator[Function]:
    """The short documented functions and methods of a module."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return
    lines = source.split("\n")
    members = [node for parent in module.body if isinstance(parent, ast.ClassDef) for node in parent.body]
    for node in module.body + members:
        if not isinstance(node, ast.FunctionDef) or len(node.body) < 2:
            continue
        summary = " ".join((ast.get_docstring(node) or "").split("\n\n")[0].split())
        docstring = node.body[0]
        kept = lines[node.lineno - 1 : docstring.lineno - 1] + lines[docstring.end_lineno : node.end_lineno]
        code = textwrap.dedent("\n".join(line for line in kept if line.strip()))
        if 10 <= len(summary) <= 200 and len(code) <= 700:
            arguments = [argument.arg for argument in node.args.args if argument.arg not in ("self", "cls")]
            yield Function(node.name, summary, arguments, code)


def conversations(source: str, rng: random.Random) -> Iterator[str]:
    """One rendered chat for each function, some with a system prompt or an earlier turn."""
    earlier: list[Message] = []
    for function in functions(source):
        make = rng.choices([_write_code, _describe_in_json, _call_tool], [0.8, 0.1, 0.1])[0]
        turn, tools = make(function, rng)
        if rng.random() < 0.35:
            turn = [message | {"reasoning_content": ""} for message in turn]
        system = [{"role": "system", "content": rng.choice(SYSTEM_PROMPTS)}] if rng.random() < 0.15 else []
        history = earlier if rng.random() < 0.1 else []
        yield render_jinja_template([system + history + turn], [*tools], chat_template=TEMPLATE.read_text())[0][0]
        earlier = [] if tools else turn


def _turn(question: str, thought: str, answer: str, **fields: Any) -> list[Message]:
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "reasoning_content": thought, "content": answer, **fields},
    ]


def _write_code(function: Function, rng: random.Random) -> tuple[list[Message], list[dict]]:
    lower = function.summary[0].lower() + function.summary[1:]
    question = rng.choice(QUESTIONS).format(
        summary=function.summary, lower=lower, bare=lower.rstrip("."), name=function.name
    )
    takes = ", ".join(function.arguments) or "no arguments"
    thought = f"The user wants a function. I will call it {function.name}. It takes {takes}."
    return _turn(question, thought, f"```python\n{function.code}\n```"), []


def _describe_in_json(function: Function, rng: random.Random) -> tuple[list[Message], list[dict]]:
    facts = {
        "name": function.name,
        "arguments": function.arguments,
        "lines": function.code.count("\n") + 1,
        "public": not function.name.startswith("_"),
    }
    answer = json.dumps(dict(rng.sample(list(facts.items()), rng.randint(1, len(facts)))))
    question = rng.choice(["Describe in JSON: {}", "{} Answer in JSON.", "Give me a JSON object. {}"])
    return _turn(question.format(function.summary), "The user wants a short JSON object.", answer), []


def _call_tool(function: Function, rng: random.Random) -> tuple[list[Message], list[dict]]:
    words = [word for word in function.summary.split() if word.isalpha()] or ["text"]
    values: dict[str, Any] = {
        name: rng.choice([rng.choice(words), rng.choice(words), rng.randrange(100), rng.random() < 0.5])
        for name in function.arguments[:3]
    }
    properties = {name: {"type": JSON_TYPES[type(value)]} for name, value in values.items()}
    parameters = {"type": "object", "properties": properties, "required": list(values)}
    described = {"name": function.name, "description": function.summary, "parameters": parameters}
    given = " and ".join(f"{name} {json.dumps(value)}" for name, value in values.items())
    question = rng.choice([f"Call {function.name}", function.summary.rstrip(".")]) + (given and f" with {given}") + "."
    call = {"function": {"name": function.name, "arguments": values}}
    turn = _turn(question, "There is a tool for this.", "", tool_calls=[call])
    if rng.random() < 0.5:
        result = rng.choice([rng.choice(words), str(rng.randrange(1000))])
        turn.append({"role": "tool", "content": result})
        turn.append({"role": "assistant", "reasoning_content": "It worked.", "content": f"The result is {result}."})
    return turn, [{"type": "function", "function": described}]
