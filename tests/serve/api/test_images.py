"""Images on the three routes: a real server process and the real clients, against transformers."""

import base64

import openai
import pytest

pytest.importorskip("torch")

from tests import torch_reference, videos, vision
from tests.checkpoints import write_tokenizer
from tests.pictures import PAD, SETTINGS, add_image_files, data_url, file_of, picture, user
from tests.serve.process import running_server

pytestmark = pytest.mark.slow
WIDE, SMALL, TOKENS = picture(150, 70), picture(30, 20), 10
QUESTION = [user(WIDE, "Which?", SMALL)]
RESULT = [user("Look"), {"role": "assistant", "content": ""}, user("Here:", WIDE) | {"role": "tool"}]
# Letters only, so that equal texts mean equal tokens.
LETTERS = {"temperature": 0, "logit_bias": dict.fromkeys(map(str, range(97, 123)), 50)}


@pytest.fixture(scope="module")
def model():
    model = vision.build()
    model.model.language_model.layers[
        1
    ].self_attn.o_proj.weight.data *= 8  # so that the likeliest letter tells images apart
    return model


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = vision.save(model, tmp_path_factory.mktemp("seeing"), torch_reference.MTPHead(model))
    flags = "--max-num-seqs 1 --max-num-batched-tokens 128 --num-speculative-tokens 2 --limit-mm-per-prompt.image 2"
    with running_server(str(folder), "--served-model-name", "m", *flags.split()) as server:
        yield server
        assert server.metric("jgdn:images_encoded_total") and server.metric("vllm:spec_decode_num_drafts_total")
        assert server.metric("jgdn:compilations_after_ready_total") == 0 and "Traceback" not in server.log.read_text()


def expected(model, messages, inputs=None, **bounds):
    """The prompt's length, and transformers' reply."""
    (prompt, pixels), reply = inputs or vision.inputs(messages, **bounds), []
    for _ in range(TOKENS):
        reply.append(97 + int(vision.logprobs(model, prompt, pixels, reply)[-1, 97:123].argmax()))
    return len(prompt), bytes(reply).decode()


def spelt(message, text, image):
    return [{"type": text, "text": p} if isinstance(p, str) else image(p["image"]) for p in message["content"]]


def in_chat(message):
    return message | {
        "content": spelt(message, "text", lambda i: {"type": "image_url", "image_url": {"url": data_url(i)}})
    }


def test_chat(server, model):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    history = [in_chat(RESULT[0]), {"role": "assistant", "tool_calls": [call]}, in_chat(RESULT[2])]
    client = server.client()
    for sent, messages, bounds in [
        ([in_chat(QUESTION[0])], QUESTION, {}),
        ([in_chat(QUESTION[0])], QUESTION, {"max_pixels": 4000}),
        (history, RESULT, {}),
    ]:
        extra = {"mm_processor_kwargs": bounds}
        reply = client.chat.completions.create(
            model="m", messages=sent, max_tokens=TOKENS, n=2, extra_body=extra, **LETTERS
        )
        want = expected(model, messages, **bounds)
        assert [(reply.usage.prompt_tokens, choice.message.content) for choice in reply.choices] == [want] * 2
        counted = server.call("/tokenize", {"messages": sent, **extra}).json
        assert counted["tokens"] == vision.inputs(messages, **bounds)[0] and PAD in counted["tokens"]
    other = picture(150, 70, seed=1)
    assert expected(model, [user(other, "Which?", SMALL)]) != expected(model, QUESTION)
    assert expected(model, [*RESULT[:2], user("Here:", other) | {"role": "tool"}]) != expected(model, RESULT)


def test_a_video_in_chat(server, model, tmp_path):
    (path := tmp_path / "clip.mp4").write_bytes(videos.encoded(frames := videos.frames(25)))
    listed = "data:video/jpeg;base64," + ",".join(base64.b64encode(file_of(each)).decode() for each in frames[:3])
    kept = {
        "do_sample_frames": False,
        "video_metadata": [{"fps": 1, "total_num_frames": 3, "frames_indices": [0, 1, 2]}],
    }
    write_tokenizer(tmp_path)
    add_image_files(tmp_path, SETTINGS)
    for url, video, settings in [(data_url(path.read_bytes(), "video/mp4"), path, {}), (listed, frames[:3], kept)]:
        content = ["See:", {"type": "video_url", "video_url": {"url": url}}, "What happens?"]
        reply = server.client().chat.completions.create(
            model="m", messages=[{"role": "user", "content": content}], max_tokens=TOKENS, **LETTERS
        )
        inputs = videos.processed(tmp_path, videos.watching(video), **settings)
        assert (reply.usage.prompt_tokens, reply.choices[0].message.content) == expected(model, None, inputs)


def test_messages(server, model):
    def blocks(message):
        source = {"type": "base64", "media_type": "image/png"}
        return spelt(
            message,
            "text",
            lambda i: {"type": "image", "source": source | {"data": base64.b64encode(file_of(i)).decode()}},
        )

    history = [
        {"role": "user", "content": "Look"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": blocks(RESULT[2])}]},
    ]
    client = server.anthropic().messages
    for sent, messages in [([{"role": "user", "content": blocks(QUESTION[0])}], QUESTION), (history, RESULT)]:
        with client.stream(model="m", messages=sent, max_tokens=TOKENS, extra_body=LETTERS) as stream:
            reply = stream.get_final_message()
        length = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
        assert (length, reply.content[0].text) == expected(model, messages)
        assert client.count_tokens(model="m", messages=sent).input_tokens == length


def test_responses(server, model):
    def parts(message):
        return spelt(
            message, "input_text", lambda i: {"type": "input_image", "image_url": data_url(i), "detail": "auto"}
        )

    history = [
        {"role": "user", "content": "Look"},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": parts(RESULT[2])},
    ]
    for sent, messages in [([{"role": "user", "content": parts(QUESTION[0])}], QUESTION), (history, RESULT)]:
        reply = server.client().responses.create(model="m", input=sent, max_output_tokens=TOKENS, extra_body=LETTERS)
        assert (reply.usage.input_tokens, reply.output_text) == expected(model, messages)


def test_a_refusal_names_the_image_as_its_dialect_has_it(server):
    damaged = data_url(file_of(WIDE)[:-500])
    with pytest.raises(openai.BadRequestError, match=r"messages\[0\].content\[2\]: .* 2 images at most"):
        server.client().chat.completions.create(model="m", messages=[in_chat(user(SMALL, SMALL, SMALL))])
    result = {"type": "tool_result", "content": [{"type": "image", "source": {"type": "url", "url": damaged}}]}
    output = {"type": "function_call_output", "output": ["a", {"type": "input_image", "image_url": damaged}]}
    for path, body, name in [
        (
            "messages",
            {"system": "a", "messages": [{"role": "user", "content": [result]}]},
            "messages[0].content[0].content[0]",
        ),
        ("responses", {"instructions": "a", "input": [output], "stream": True}, "input[0].output[1]"),
    ]:
        reply = server.call(f"/v1/{path}", body)
        assert reply.status == 400 and reply.json["error"]["message"].startswith(f"{name}: the image is damaged")
