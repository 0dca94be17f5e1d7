"""A job's updates as one JSON body, or as server-sent events."""

import time
import uuid
from collections.abc import AsyncGenerator

from serve.api.choice import Plan, counts
from serve.api.protocol import Json, to_json
from serve.errors import HttpError
from serve.worker import Job


def _envelope(plan: Plan, kind: str, model: str) -> Json:
    return {"id": f"{plan.id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


async def whole_body(plan: Plan, job: Job, model: str) -> Json:
    events: list[list[Json]] = [[] for _ in plan.choices]
    async for batch in job.batches():
        for choice, update in batch:
            events[choice.index] += choice.events(update)
    choices = [choice.whole(events[choice.index]) for choice in plan.choices]
    body = _envelope(plan, plan.whole_object, model) | {"choices": choices, "usage": plan.usage()}
    if plan.delivery.token_ids and plan.prompt_ids_on_top:
        body["prompt_token_ids"] = plan.choices[0].generation.prompt
    return body


async def event_stream(plan: Plan, job: Job, model: str) -> AsyncGenerator[bytes]:
    """One event for each token, and one write for all that a step gave."""
    head = f'data: {to_json(_envelope(plan, plan.event_object, model))[:-1]},"choices":['
    delivery, remaining = plan.delivery, len(plan.choices)
    try:
        async for batch in job.batches():
            lines = []
            for choice, update in batch:
                prompt = choice.generation.prompt
                for event in choice.events(update):
                    extra = ""
                    if delivery.continuous_usage:
                        extra += f',"usage":{to_json(counts(len(prompt), choice.sent))}'
                    if delivery.token_ids and plan.prompt_ids_on_top and not choice.sent:
                        extra += f',"prompt_token_ids":{to_json(prompt)}'
                    lines.append(f"{head}{to_json(event)}]{extra}}}\n\n")
                remaining -= update.finish_reason is not None
            if not remaining:
                if delivery.include_usage:
                    lines.append(f'{head}],"usage":{to_json(plan.usage())}}}\n\n')
                lines.append("data: [DONE]\n\n")
            yield "".join(lines).encode()
    except Exception as error:  # the status has been sent, so the error is an event
        yield error_event(error)


def error_event(error: BaseException) -> bytes:
    """The end of a stream that failed."""
    return f"data: {to_json(HttpError.of(error).body)}\n\ndata: [DONE]\n\n".encode()
