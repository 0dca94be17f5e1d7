"""The load generator, against a scripted server whose timing is known."""

import asyncio
import json
import math

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import jgdn
from scripts.bench.__main__ import main as bench
from scripts.bench.replay import replay
from scripts.bench.traces import Arrival, poisson_trace, read_trace
from serve.app import serving
from tests.compiling import optimised

FIRST_TOKEN, PER_TOKEN = 0.3, 0.05


def against_script(client, *, together=1):
    """Run `client(url)`. The server answers only once `together` requests are open; a text prompt names a fault."""

    async def models(request):
        return web.json_response({"data": [{"id": "scripted"}]})

    async def main():
        barrier = asyncio.Barrier(together)

        async def complete(request):
            body = await request.json()
            assert body["model"] == "scripted"
            fault = body["prompt"]
            if fault == "refused":
                return web.Response(status=429)
            response = web.StreamResponse()
            await response.prepare(request)
            await barrier.wait()
            tokens = body["max_tokens"] - (fault == "short")
            for index in range(tokens):
                await asyncio.sleep(PER_TOKEN if index else FIRST_TOKEN)
                await response.write(b'data: {"choices": [{"te')
                await response.write(b'xt": "x"}]}\n\n')
            usage = {"prompt_tokens": min(len(body["prompt"]), 100), "completion_tokens": tokens}
            last = {"error": "out of luck"} if fault == "failed" else {"choices": [], "usage": usage}
            if fault != "cut":
                await response.write(f"data: {json.dumps(last)}\n\ndata: [DONE]\n\n".encode())
            return response

        app = web.Application()
        app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", complete)])
        async with TestServer(app) as server:
            return await asyncio.to_thread(client, str(server.make_url("/v1")))

    return asyncio.run(main())


def test_latencies_count_from_when_each_request_was_due():
    trace = [Arrival(1.0 + 0.1 * index, [1, 2, 3], 6) for index in range(3)]
    summary, errors = against_script(lambda url: replay(url, trace))
    assert (summary["done"], summary["tokens"], errors) == (3, 18, [])
    assert summary["offered requests/s"] == pytest.approx(10)
    assert FIRST_TOKEN <= summary["first token, ms"]["median"] / 1e3 < 1.0
    total = summary["total, ms"]["median"] / 1e3
    assert FIRST_TOKEN + 5 * PER_TOKEN <= total < 1.5
    assert summary["per token, ms"]["median"] / 1e3 == pytest.approx(PER_TOKEN, rel=0.8)
    assert summary["tokens/s"] == pytest.approx(18 / (total + 0.2), rel=0.3)


def test_the_loop_is_open():
    trace = poisson_trace(math.inf, 120, 4, 1)  # more than aiohttp's usual cap on connections
    assert against_script(lambda url: replay(url, trace, timeout=20), together=120)[0]["done"] == 120


def test_work_left_undone_is_an_error_and_earns_no_throughput():
    trace = [Arrival(0, prompt, 2) for prompt in ("fine", "refused", "short", "failed", "cut", [0] * 101)]
    summary, errors = against_script(lambda url: replay(url, trace))
    assert summary["tokens"] == 2
    for error, words in zip(errors, ("429", "got 1", "out of luck", "without", "counted 100"), strict=True):
        assert words in error


def test_poisson_gaps_are_exponential():
    gaps = np.diff([arrival.at for arrival in poisson_trace(5, 4000, 1, 1)])
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.2, 0.2), rel=0.08)


def test_a_sweep_writes_its_table_figures_and_plot(tmp_path, capsys):
    figures, plot = tmp_path / "figures.json", tmp_path / "plot.png"
    flags = ["--rate", "50", "inf", "--requests", "3", "--prompt-tokens", "5", "--max-tokens", "2"]
    against_script(lambda url: bench(["serve", "--url", url, *flags, "--json", str(figures), "--plot", str(plot)]))
    assert [summary["tokens"] for summary in json.loads(figures.read_text())] == [6, 6]
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert "all at once" in capsys.readouterr().out


def test_a_trace_is_read_and_a_bad_line_is_named(tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_text('{"at": 0, "prompt": "def", "max_tokens": 3}\n\n{"at": 1.5, "prompt_tokens": 7, "max_tokens": 4}\n')
    first, second = read_trace(path)
    assert first == Arrival(0, "def", 3)
    assert (second.at, len(second.prompt), second.max_tokens) == (1.5, 7, 4)
    path.write_text(path.read_text() + '{"at": 2, "prompt": "def"}\n')
    with pytest.raises(SystemExit, match=r"line 4.*max_tokens"):
        bench(["serve", "--trace", str(path)])


LINES = '{"at": 0, "prompt": "a\u2028b\x85é", "max_tokens": 3}\n{"at": 1, "prompt": [5], "max_tokens": 4, "note": 1}\n'


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + LINES,
        LINES.replace("\n", "\r\n"),
        LINES.replace("\n", "\r"),
        LINES.strip(),
        LINES.replace('"at": 1', '"at": "1"'),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "trace.jsonl").write_bytes(saved.encode())
    assert read_trace(path) == [Arrival(0, "a\u2028b\x85é", 3), Arrival(1, [5], 4)]


def test_a_trace_saved_from_a_table_may_have_nulls_and_whole_floats(tmp_path):
    (path := tmp_path / "trace.jsonl").write_text(
        '{"at":0.0,"prompt":"12","max_tokens":4,"conversation":1.0,"prompt_tokens":null}\n'
        '{"at":0.5,"prompt":null,"max_tokens":8,"conversation":null,"prompt_tokens":12.0}\n'
    )
    first, second = read_trace(path)
    assert first == Arrival(0, "12", 4, 1)
    assert (second.at, len(second.prompt), second.max_tokens, second.conversation) == (0.5, 12, 8, None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES.encode("utf-16"), "not UTF-8"),
        (b"", "no requests"),
        *(
            (LINES.replace('"at": 1', f'"at": {at}').encode(), "line 2")
            for at in ("NaN", "1e999", "-1", "null", '"nan"', '"inf"', '"soon"')
        ),
        (b'{"at": 0, "prompt": "a", "max_tokens": 1.5}', "max_tokens"),
        (b'{"at": 0, "prompt": null, "prompt_tokens": null, "max_tokens": 1}', "needs a prompt"),
        (b'{"at": 0, "prompt": "a", "max_tokens": 0}', "max_tokens"),
        (b'{"at": 0, "max_tokens": 1}', "needs a prompt"),
        (b'{"at": 0, "max_tokens": 1, "prompt": [1], "conversation": 1}', "must be text"),
    ],
)
def test_a_trace_that_cannot_be_replayed_is_refused(tmp_path, content, message):
    (path := tmp_path / "trace.jsonl").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        bench(["serve", "--trace", str(path)])


@pytest.mark.slow
def test_four_times_as_many_users_as_slots_reuse_their_earlier_prompts(tmp_path):
    flags = f"--users 16 --turns 3 --prompt-tokens 900 --max-tokens 12 --json {tmp_path}/out.json"
    with optimised(), jgdn.Engine("demo", max_num_seqs=4, warmup=False) as engine, serving(engine) as url:
        bench(["serve", "--url", url, *flags.split()])
    (summary,) = json.loads((tmp_path / "out.json").read_text())
    assert summary["done"] == 48 and 0.9 <= summary["prompts reused"] < 1
