"""No request can hurt another: each of these is answered or refused in time, beside a stream, in bounded memory."""

import contextlib
import gzip
import itertools
import json
import random
import resource
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.serve import bystander
from tests.serve.conftest import FLAGS
from tests.serve.process import eventually, running_server
from tests.text.demo import DEMO, TOKENIZER

pytestmark = pytest.mark.slow

SECONDS, LONGEST_WAIT, MEMORY = 10, 1, 2**30
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hi"}]
NO_THINKING = {"messages": HELLO, "reasoning_effort": "none", "max_tokens": 20}


@pytest.fixture(scope="module")
def target():
    """A server whose processes cannot take much more memory than they have, so that a fault cannot harm the machine."""
    with running_server("demo", *FLAGS, "--api-key", "secret") as server:
        assert server.call(CHAT, NO_THINKING).status == 200
        process = psutil.Process(server.process.pid)
        cap = process.memory_info().data + 3 * MEMORY
        process.rlimit(resource.RLIMIT_DATA, (cap, cap))
        yield server
        assert "Traceback" not in server.log.read_text()


def memory_of(process):
    """Its own, and all that its descendants do not share."""
    total = process.memory_info().rss
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += child.memory_full_info().pss
    return total


@contextlib.contextmanager
def watched(server, process, memory=MEMORY, seconds=SECONDS):
    """Checks the bounds on what the block does, while another client streams."""
    over, times, sizes = threading.Event(), [], [memory_of(process)]

    def listen():
        for line in other.stdout:
            times.append(float(line))

    def measure():
        while not over.wait(0.05):
            sizes.append(memory_of(process))

    command = [sys.executable, bystander.__file__, server.url, server.key or "none"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as other, ThreadPoolExecutor() as pool:
        watchers = pool.submit(listen), pool.submit(measure)
        try:
            eventually(lambda: times)
            start = time.monotonic()
            yield
            end = time.monotonic()
            eventually(lambda: times[-1] > end or watchers[0].done())
            assert other.poll() is None and not watchers[0].done(), "The other client's stream failed"
        finally:
            over.set()
            other.kill()
        for watcher in watchers:
            watcher.result()
    wait, growth = max(b - a for a, b in itertools.pairwise(times)), max(sizes) - sizes[0]
    print(f"{end - start:.1f} s; the other stream waited {wait:.2f} s; memory grew by {growth / 2**20:.0f} MiB")
    assert end - start < seconds and wait < LONGEST_WAIT and growth < memory


def schema(value):
    return NO_THINKING | {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


def chain(count):
    links = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": {"type": "null"}}}


def referring_tool(count):
    properties = {f"p{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i}"}} for i in range(count)}
    parameters = {
        "properties": properties,
        "required": list(properties),
        "$defs": {f"d{i}": {"enum": [i]} for i in range(count)},
    }
    return NO_THINKING | {"tools": [{"function": {"name": "f", "parameters": parameters}}], "tool_choice": "required"}


def biases(count):
    """`demo` has few tokens, so each is spelt several times."""
    return {"0" * (i // 4000) + str(i % 4000): 1 for i in range(count)}


def asks(text):
    return NO_THINKING | {"messages": [{"role": "user", "content": text}]}


def tool_with(junk):
    return NO_THINKING | {"tools": [{"function": {"name": "f", "junk": junk}}]}


def near_misses(letter):
    return {"stop": [letter * 1000 + f"{i}b" for i in range(64)]}


SCORED = {"echo": True, "logprobs": 20, "max_tokens": 0}
ONLY_A = {"prompt": "a", "logit_bias": {TOKENIZER.encode("a")[0]: 100}, "n": 4, "max_tokens": 300}
MANY = {"prompt": "x", "n": 128, "max_tokens": 1}
CODE = "def f(x) return x\n"
SERVED, REFUSED, TOO_LONG = '"usage"', "cannot be enforced", "maximum context length is 1024"
# name: (path, what makes the body, how many at once, words of the answer)
REQUESTS = {
    "chained $defs": (CHAT, lambda: schema(chain(2000)), 1, REFUSED),
    "multipleOf": (
        CHAT,
        lambda: schema({"type": "integer", "multipleOf": 16777216}),
        4,
        "4 seconds a step and 192 MiB",
    ),
    "a? 20,000 times": (CHAT, lambda: NO_THINKING | {"guided_regex": "[xy][xy]" + "a?" * 20_000}, 1, REFUSED),
    "15 MB of code": (COMPLETIONS, lambda: {"prompt": CODE * 800_000}, 1, TOO_LONG),
    "15 MB of one word": (CHAT, lambda: asks("a" * 15_000_000), 1, TOO_LONG),
    "15 MB of spaces": ("/v1/responses", lambda: {"input": f"a{' ' * 15_000_000}a"}, 1, TOO_LONG),
    "15 MB of special tokens": ("/v1/messages", lambda: asks("<|im_end|>" * 1_500_000), 1, "prompt is too long"),
    "15 MB to count": ("/tokenize", lambda: {"prompt": CODE * 800_000}, 1, "more than 1048576 tokens"),
    "5 million lists": (COMPLETIONS, lambda: b'{"prompt": [' + b"[]," * 5_000_000 + b"[]]}", 1, "500000 brackets"),
    "the most lists": (CHAT, lambda: tool_with([[]] * 490_000), 1, TOO_LONG),
    "the most numbers": (CHAT, lambda: tool_with([0] * 2_000_000), 1, TOO_LONG),
    "system messages": (CHAT, lambda: {"messages": [{"role": "system", "content": "a " * 400}] * 16_000}, 1, TOO_LONG),
    "the most messages": (CHAT, lambda: {"messages": HELLO * 16_384}, 1, TOO_LONG),
    "too many messages": (CHAT, lambda: {"messages": HELLO * 100_000}, 1, "16384"),
    "logit_bias times n": (COMPLETIONS, lambda: MANY | {"logit_bias": biases(100_000), "n": 32}, 1, SERVED),
    "echo times n": (COMPLETIONS, lambda: MANY | SCORED | {"prompt": [5] * 1000}, 1, "at most 1048576"),
    "stop strings that nearly match": (COMPLETIONS, lambda: ONLY_A | near_misses("a"), 1, SERVED),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_hostile_request_hurts_no_other(target, name):
    path, make, count, words = REQUESTS[name]
    data = body if isinstance(body := make(), bytes) else json.dumps(body).encode()
    with watched(target, psutil.Process(target.process.pid)), ThreadPoolExecutor(count) as pool:
        replies = list(pool.map(lambda _: target.call(path, data), range(count)))
    for reply in replies:
        assert reply.status in (200, 400, 413) and words in reply.data.decode(), reply.data[:500]
    assert target.call(CHAT, NO_THINKING | {"guided_choice": ["yes"]}).json["choices"][0]["message"]["content"] == "yes"


@pytest.mark.parametrize(("key", "status"), [("", 401), ("secret", 413)])
def test_a_small_body_that_inflates_hugely(target, key, status):
    data = gzip.compress(bytes(2**26)) + gzip.compress(bytes(2**24)) * 250  # 4 GiB in 4 MB
    with watched(target, psutil.Process(target.process.pid)):
        assert target.call(COMPLETIONS, data, {"Content-Encoding": "gzip", "X-Api-Key": key}).status == status


def test_sigterm_is_not_held_up_by_a_grammar(target):
    endless = schema({"type": "integer", "multipleOf": 16777216})
    with contextlib.ExitStack() as held:
        for _ in range(4):
            held.callback(target.open(CHAT, endless).close)
        family = eventually(lambda: len(found := psutil.Process(target.process.pid).children(True)) > 1 and found)
        target.process.terminate()
        assert target.process.wait(SECONDS) == 0
    psutil.wait_procs(family, 2)
    assert not [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


# `demo` has too small a context and vocabulary for the rest, and is too slow to write their replies.


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A scripted server with the real models' context, and a made-up vocabulary of their size."""
    folder, rng = tmp_path_factory.mktemp("large"), random.Random(0)
    source = json.loads((DEMO / "tokenizer.json").read_text())
    vocabulary, words = source["model"]["vocab"], list(source["model"]["vocab"])
    while len(vocabulary) < 248_000:
        if (word := "".join(pair := rng.sample(words, 2))) not in vocabulary:
            vocabulary[word] = len(vocabulary)
            source["model"]["merges"].append(pair)
    for id, token in enumerate(source["added_tokens"], len(vocabulary)):
        token["id"] = id
    (folder / "tokenizer.json").write_text(json.dumps(source))
    for name in ("tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(DEMO / name, folder)
    with running_server(str(folder), module="tests.serve.scripted") as server:
        assert server.call(CHAT, NO_THINKING).status == 200
        yield server


def test_the_largest_body_hurts_no_other(large):
    image = b'{"type": "image", "source": {"type": "base64", "data": "%s"}},' % (b"A" * 2**21)
    parts = [b'{"messages": [{"role": "assistant", "content": ""}, {"role": "user", "content": [', *[image] * 250]
    with watched(large, psutil.Process(large.process.pid), memory=2 * MEMORY, seconds=3 * SECONDS):
        reply = large.call("/v1/messages", iter([*parts, b'"Go on."]}]}']))
    assert reply.status == 200 and "and 245 more" in reply.headers["X-Jgdn-Warning"]


def says(text, count=1):
    return f"<say {count} times>{text}</say>"


LONG = {"prompt": [5] * 6000, "n": 8}
ONE_EVENT = {"prompt": [5] * 49_000, "stream": True}
ECHOED = MANY | {"prompt": "é" + " " * 500_000, "echo": True}
BIASED = MANY | {"logit_bias": dict.fromkeys(range(100_000), 1)}
RUN = [{"function": {"name": "run", "parameters": {"properties": {"a": {"type": "string"}}}}}]
LARGE_REQUESTS = {
    "the first grammar": (COMPLETIONS, {"prompt": says("yes"), "guided_choice": ["yes"]}, '"yes"'),
    "$ref in 1,000 parameters": (CHAT, referring_tool(1000) | asks(says("<tool_call>")) | {"max_tokens": 1}, SERVED),
    "the most logit_bias times n": (COMPLETIONS, BIASED | {"n": 10}, SERVED),
    "too much logit_bias times n": (COMPLETIONS, BIASED, "at most 1048576"),
    "the most echo times n": (COMPLETIONS, LONG | SCORED, SERVED),
    "the same, streamed": (COMPLETIONS, LONG | SCORED | {"stream": True}, '"length"'),
    "the most prompt_logprobs times n": (COMPLETIONS, LONG | {"prompt_logprobs": 20}, SERVED),
    "the most prompt_logprobs in one event": (COMPLETIONS, ONE_EVENT | {"prompt_logprobs": 20}, '"rank"'),
    "the most characters to echo": (COMPLETIONS, ECHOED, SERVED),
    "those characters, streamed": (COMPLETIONS, ECHOED | {"stream": True}, '"length"'),
    "the most prompt times n": (COMPLETIONS, MANY | {"prompt": [5] * 65_000, "return_token_ids": True}, SERVED),
    "the most text from tokens": ("/detokenize", {"tokens": TOKENIZER.encode(" " * 32) * 2**20}, '"prompt"'),
    "blank tokens": (CHAT, asks(says("\r", 100_000)) | {"tools": RUN, "max_tokens": None}, '"stop"'),
    "a long near match": (COMPLETIONS, {"prompt": says("~", 50_000), "max_tokens": 10**5} | near_misses("~"), '"stop"'),
}


@pytest.mark.parametrize("name", LARGE_REQUESTS)
def test_a_large_request_hurts_no_other_at_a_real_models_sizes(large, name):
    path, body, words = LARGE_REQUESTS[name]
    data = json.dumps(body).encode()
    with watched(large, psutil.Process(large.process.pid)):
        reply = large.call(path, data)
    assert words.encode() in reply.data, reply.data[:500]
