"""Stored responses, truncation and logprobs on /v1/responses, through the openai client."""

import openai
import pytest

from serve import service
from tests.serve.scripted import ScriptedEngine, scripted_server
from tests.text.demo import TOKENIZER, call

RUN = {"type": "function", "name": "run", "parameters": {"type": "object"}}


def test_a_stored_turn_gives_the_prompt_that_the_whole_history_does(scripted):
    responses, fields = scripted.client().responses, {"model": "demo", "tools": [RUN]}
    scripted.engine.script = f"Hm.\n</think>\n\nWait.\n\n{call(a='x')}"
    history, previous = [], openai.omit
    for turn in ("One.", "Two.", "Three."):
        new = [{"role": "user", "content": turn}]
        with responses.stream(input=new, previous_response_id=previous, instructions=turn, **fields) as stream:
            response = stream.get_final_response()
        prompts, previous = {scripted.engine.prompt}, response.id
        named = [{"type": "item_reference", "id": item["id"]} if "id" in item else item for item in history]
        for sent in (history, named):
            responses.create(input=sent + new, instructions=turn, store=False, **fields)
            prompts.add(scripted.engine.prompt)
        assert len(prompts) == 1
        history += new + [item.model_dump(exclude_none=True) for item in responses.retrieve(response.id).output]
    assert scripted.engine.prompt.count("Wait.") == 2 and scripted.engine.prompt.count("One.") == 1


def test_responses_are_their_keys_alone_and_bounded(monkeypatch):
    monkeypatch.setattr(service, "STORE_BYTES", 200_000)
    engine = ScriptedEngine("</think>Private.")
    with scripted_server(engine, api_keys=("mine", "theirs"), shared_prefix_cache=True) as server:
        mine, theirs = (server.client().with_options(api_key=key).responses for key in ("mine", "theirs"))

        def gone(responses, id):
            for ask in (responses.retrieve, responses.delete, lambda id: responses.create(previous_response_id=id)):
                with pytest.raises(openai.NotFoundError):
                    ask(id)

        kept, deleted = (mine.create(input="Hi.", extra_headers={"X-Request-Id": "same"}) for _ in range(2))
        gone(mine, mine.create(input="Hi.", store=False).id)
        gone(theirs, kept.id)
        mine.delete(deleted.id)
        gone(mine, deleted.id)
        for responses, response in ((theirs, kept), (mine, deleted)):
            items = [{"id": response.output[0].id}, {"role": "user", "content": "Hi."}]
            assert "not stored" in responses.with_raw_response.create(input=items).headers["X-Jgdn-Warning"]
            assert "Private" not in engine.prompt

        first, *_, last = (theirs.create(input=f"{n} " * 10_000) for n in range(8))
        gone(theirs, first.id)
        assert theirs.retrieve(last.id) == last and mine.retrieve(kept.id) == kept


def test_truncation_keeps_the_instructions_the_question_and_the_newest_calls(scripted):
    def turn(n):
        made = {"type": "function_call", "call_id": str(n), "name": "run", "arguments": f'{{"a": "call {n}."}}'}
        return made, {"type": "function_call_output", "call_id": str(n), "output": f"result {n}." + " x" * 100}

    items = [{"role": "user", "content": "Old."}, {"role": "user", "content": "Task."}]
    items += [item for n in range(60) for item in turn(n)]
    create = scripted.client().responses.create
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        create(model="demo", input=items)
    response = create(model="demo", input=items, instructions="Rules.", truncation="auto")
    prompt = scripted.engine.prompt
    calls, results = ([n for n in range(60) if f"{word} {n}." in prompt] for word in ("call", "result"))
    assert calls == results == list(range(calls[0], 60)) and "Rules." in prompt and "Task." in prompt
    assert "Old." not in prompt and 2400 < response.usage.input_tokens <= 4096 - 512
    create(model="demo", input=turn(60), previous_response_id=response.id, instructions="Rules.", truncation="auto")
    assert "Task." in scripted.engine.prompt and "result 60." in scripted.engine.prompt
    create(model="demo", input=items[:8], truncation="auto")
    assert "Old." in scripted.engine.prompt


def test_logprobs_cover_the_answer_and_not_its_thinking(scripted):
    scripted.engine.script = f"Hm.\n</think>\n\n{(answer := 'A 😀 <b> and more.')}"
    with scripted.client().responses.stream(model="demo", input="x", top_logprobs=2) as stream:
        streamed = [each for event in stream if event.type == "response.output_text.delta" for each in event.logprobs]
        scores = stream.get_final_response().output[1].content[0].logprobs
    assert [bytes(each.bytes) for each in scores] == list(map(TOKENIZER.token_bytes, TOKENIZER.encode(answer)))
    assert [each.token for each in streamed] == [each.token for each in scores]
    assert {(each.logprob, len(each.top_logprobs)) for each in scores} == {(-1, 2)}


def test_the_real_models_logprobs_are_those_of_the_chat_route(client):
    fields = {"model": "demo", "temperature": 0, "top_logprobs": 3, "extra_body": {"enable_thinking": False}}
    question = [{"role": "user", "content": "Return the sum of two numbers."}]
    chat = client.chat.completions.create(messages=question, logprobs=True, max_tokens=4, **fields).choices[0]
    scores = client.responses.create(input=question, max_output_tokens=4, **fields).output[0].content[0].logprobs
    assert [each.bytes for each in scores] == [each.bytes for each in chat.logprobs.content]
    for ours, theirs in zip(scores, chat.logprobs.content, strict=True):
        wanted = [each.logprob for each in (theirs, *theirs.top_logprobs)]
        assert [each.logprob for each in (ours, *ours.top_logprobs)] == pytest.approx(wanted, abs=1e-4)
