"""Holds a reply to a JSON schema, and forces a tool call: python examples/structured_output.py [MODEL]"""

import json
import sys

import jgdn

model = sys.argv[1] if len(sys.argv) > 1 else "demo"
schema = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 20}, "public": {"type": "boolean"}},
    "required": ["name", "public"],
    "additionalProperties": False,
}
messages = [{"role": "user", "content": "Describe in JSON: Return the sum of two numbers."}]

with jgdn.Engine(model, max_num_seqs=2, warmup=False) as engine:
    response_format = {"type": "json_schema", "json_schema": {"name": "function", "schema": schema}}
    reply = engine.generate(messages, response_format=response_format, thinking_token_budget=64)
    print(json.dumps(json.loads(reply.content)))

    tools = [{"type": "function", "function": {"name": "describe", "parameters": schema}}]
    reply = engine.generate(
        messages, tools=tools, tool_choice="required", parallel_tool_calls=False, thinking_token_budget=64
    )
    print(json.dumps(reply.tool_calls[0]["function"]))
