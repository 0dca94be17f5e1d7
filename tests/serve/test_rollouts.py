"""Adapters over HTTP, and the routes for a trainer, on a real engine."""

import asyncio
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jgdn
from serve import batch, flags
from serve.app import serving
from serve.batch_files import BatchFiles
from serve.settings import Settings
from tests.checkpoints import TWO_LAYERS, write_checkpoint
from tests.engine.conftest import start
from tests.engine.driver import before_each_plan, prompt_of
from tests.engine.test_adapters import Trained, write_adapter
from tests.serve.process import Server, eventually
from tests.serve.scripted import ScriptedEngine, scripted_server

FLAG, ROUTES = "--allowed-local-weights-path", ("/pause", "/sleep", "/update_weights", "/v1/load_lora_adapter")
BODY = {"prompt": prompt_of(70), "max_tokens": 30, "seed": 1, "temperature": 1, "ignore_eos": True, "logprobs": 0}
BODY |= {"return_token_ids": True}
SAID = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("weights")
    for seed, name in enumerate(("old", "new")):
        write_checkpoint(root / name, seed=seed, **TWO_LAYERS)
        write_adapter(root / f"{name}-adapter", root / "old", seed)
    return root


@pytest.fixture(scope="module")
def running(root):
    line = f"{root / 'old'} --served-model-name base --api-key k {FLAG} {root} --lora-modules sql={root}/old-adapter"
    line += " --max-num-seqs 1 --max-num-batched-tokens 128 --num-speculative-tokens 3 --num-scheduler-steps 2"
    launch = flags.parse(f"{line} --enable-lora --no-warmup --logprobs-mode processed_logprobs".split())
    with start(launch.model, **launch.options) as engine, serving(engine, launch.settings) as url:
        yield engine, Server(url, key="k")


@pytest.fixture
def engine(running, root):
    yield running[0]
    running[0].wake_up()
    running[0].resume_generation()
    running[0].update_weights(root / "old")


@pytest.fixture
def server(running, engine):
    return running[1]


def post(server, path, **body):
    reply = server.call(path, body or b"")
    assert reply.status == 200, reply.data
    return reply.json


def complete(server, **fields):
    return post(server, "/v1/completions", **BODY | fields)["choices"][0]


@pytest.mark.slow
def test_every_dialect_and_a_batch_file_choose_an_adapter_by_its_name(engine, server, root, tmp_path):
    cards = server.call("/v1/models").json["data"]
    assert [(c["id"], c.get("parent"), c.get("root")) for c in cards] == [
        ("base", None, None),
        ("sql", "base", f"{root}/old-adapter"),
    ]
    assert server.call("/v1/models/sql").json == cards[1]
    assert "base, sql" in server.call("/v1/completions", BODY | {"model": "c"}).json["error"]["message"]

    fields = {"temperature": 0, "allowed_token_ids": list(range(97, 123))}
    want = {name: engine.generate(SAID, max_tokens=16, lora_request=name, **fields).text for name in (None, "sql")}
    assert want[None] != want["sql"]
    prompt = post(server, "/tokenize", messages=SAID, model="sql")["tokens"]
    bodies = {
        "/v1/completions": {"prompt": prompt, "max_tokens": 16},
        "/v1/chat/completions": {"messages": SAID, "max_tokens": 16},
        "/v1/messages": {"messages": SAID, "max_tokens": 16},
        "/v1/responses": {"input": SAID, "max_output_tokens": 16},
    }
    for route, body in bodies.items():
        for model, text in zip(("base", "sql"), want.values(), strict=True):
            reply = post(server, route, model=model, **body, **fields)
            assert reply["model"] == model and f'"{text}"' in json.dumps(reply), route

    line = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions"}
    line["body"] = bodies[line["url"]] | fields | {"model": "sql"}
    (tmp_path / "in").write_text(json.dumps(line) + "\n")
    files = BatchFiles(tmp_path / "in", tmp_path / "out", "")
    asyncio.run(batch.answer(engine, Settings(model_names=("base",)), files))
    files.close()
    assert f'"{want["sql"]}"' in (tmp_path / "out").read_text()


@pytest.mark.slow
def test_adapters_come_and_go(server, root):
    base, old = (complete(server, model=name)["logprobs"] for name in ("base", "sql"))
    post(server, "/v1/load_lora_adapter", lora_name="policy", lora_path=f"{root}/old-adapter")
    assert complete(server, model="policy")["logprobs"] == old != base
    for name in ("policy", "base"):
        assert server.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": "new-adapter"}).status == 400
    post(server, "/load_lora_adapter", lora_name="policy", lora_path="new-adapter", load_inplace=True)
    assert complete(server, model="policy")["logprobs"] not in (old, base)
    post(server, "/v1/unload_lora_adapter", lora_name="policy")
    assert server.call("/v1/unload_lora_adapter", {"lora_name": "policy"}).status == 404
    assert server.call("/v1/completions", BODY | {"model": "policy"}).status == 404
    refused = server.call("/v1/load_lora_adapter", {"lora_name": "x", "lora_path": "new"})
    assert refused.status == 400 and "adapter_config.json" in refused.json["error"]["message"]


def pause_midway(engine, server, pool, mode):
    """Sends two requests, and pauses once the first has some tokens, while the second waits for its slot."""
    asked = []

    def hold(scheduler):
        if not asked and scheduler.running and scheduler.running[0].generated:
            asked.append(pool.submit(server.call, "/v1/completions", BODY))
            eventually(lambda: len(engine._loop._outputs) == 2 and engine._loop._commands.qsize() == 1)
            asked.append(pool.submit(post, server, f"/pause?mode={mode}"))
            eventually(lambda: engine._loop._commands.qsize() == 2)

    with before_each_plan(engine, hold):
        first = pool.submit(complete, server)
        eventually(lambda: len(asked) == 2)
        asked[1].result()
    assert server.call("/is_paused").json == {"is_paused": True}
    return first, asked[0]


@pytest.mark.slow
def test_a_kept_reply_goes_on_with_the_new_weights_after_a_sleep(engine, server, root):
    old = complete(server)
    with ThreadPoolExecutor(3) as pool:
        first, second = pause_midway(engine, server, pool, "keep")
        done = max(request.generated for request in engine._loop._outputs)
        post(server, "/sleep?level=1")
        assert server.call("/is_sleeping").json == {"is_sleeping": True} and server.call("/resume", b"").status == 503
        post(server, "/wake_up")
        post(server, "/update_weights", weight_dir="new")
        assert 0 < done < 30 and not first.done() and not second.done()
        post(server, "/resume")
    ids, scores = first.result()["token_ids"], first.result()["logprobs"]["token_logprobs"]
    assert len(ids) == 30 and scores[:done] == pytest.approx(old["logprobs"]["token_logprobs"][:done], abs=1e-4)
    new = Trained(root / "new")
    want = new.score(new.params, np.array([BODY["prompt"] + ids]))[0, 69 + done :]
    np.testing.assert_allclose(scores[done:], want, atol=1e-3)
    assert second.result().json["choices"][0]["token_ids"] == complete(server)["token_ids"] != old["token_ids"]


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "reason", "status"), [("abort", "abort", 503), ("wait", "length", 200)])
def test_a_pause_ends_or_finishes_the_open_requests_and_holds_new_ones(engine, server, mode, reason, status):
    whole = complete(server)["token_ids"]
    with ThreadPoolExecutor(3) as pool:
        first, second = (future.result() for future in pause_midway(engine, server, pool, mode))
        assert (first["finish_reason"], second.status) == (reason, status)
        assert first["token_ids"] == whole[: len(first["token_ids"])]
        late = pool.submit(complete, server)
        eventually(lambda: engine.stats().waiting == 1)
        assert server.call("/pause?mode=soon", b"").status == 400 and not late.done()
        post(server, "/resume")
    assert late.result()["token_ids"] == whole


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.7, "top_k": 5, "presence_penalty": 1.5},
        {"temperature": 1.5, "top_k": 200, "top_p": 0.8},
        {"temperature": 3, "top_p": 0.5, "allowed_token_ids": list(range(100, 200))},
    ],
)
def test_processed_logprobs_are_those_of_transformers_processors(server, root, fields):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    reply, (model, params) = (
        complete(server, logprobs=6, return_tokens_as_token_ids=True, **fields),
        jgdn.load(root / "old"),
    )
    ids = reply["token_ids"]
    logits = torch.tensor(
        np.array(jax.jit(model.apply)({"params": params}, np.array([BODY["prompt"] + ids]))[0, 69:-1])
    )
    for step in range(len(ids)):
        logits[step, list(set(ids[:step]))] -= fields.get("presence_penalty", 0)
    logits[:, list({*range(512)} - {*fields.get("allowed_token_ids", range(512))})] = -torch.inf
    logits = transformers.TopKLogitsWarper(fields.get("top_k", 512))(None, logits / fields["temperature"])
    want = transformers.TopPLogitsWarper(fields.get("top_p", 1.0))(None, logits).log_softmax(1).clamp(min=-9999)
    np.testing.assert_allclose(reply["logprobs"]["token_logprobs"], want[range(len(ids)), ids], atol=1e-3)
    tops = [sorted(top.values(), reverse=True)[:6] for top in reply["logprobs"]["top_logprobs"]]
    np.testing.assert_allclose(tops, want.topk(6).values, atol=1e-3)


def test_no_path_leads_out_of_the_folder(root, tmp_path):
    allowed, outside = tmp_path / "allowed", shutil.copytree(root / "old", tmp_path / "allowed-not")
    for name in ("good", "linked file", "linked folder", "pipe", "hub/refs"):
        (allowed / name).mkdir(parents=True)
    links = {"link": outside, "loop": "loop", "linked file/config.json": outside / "config.json", "latest": "good"}
    for name, target in (links | {"linked folder/more": "../linked file", "good/again": "."}).items():
        (allowed / name).symlink_to(target)
    os.mkfifo(allowed / "pipe" / "config.json")
    (allowed / "hub/refs/main").write_text(str(outside))
    engine, read = ScriptedEngine(), []
    engine.update_weights, engine.load_lora_adapter = read.append, lambda _, path, **__: read.append(path)
    bad = [str(outside), "../allowed-not", "good/../..", "link", "loop", "linked file", "linked folder", "pipe", "hub"]
    with scripted_server(engine, api_keys=("k",), allowed_local_weights_path=str(allowed)) as server:
        for path in [*bad, "demo", "owner/name", "a\0b"]:
            for route, field in (("/update_weights", "weight_dir"), ("/v1/load_lora_adapter", "lora_path")):
                reply = server.call(route, {field: path, "lora_name": "a"})
                assert (reply.status, reply.json["error"]["param"]) == (400, field), path
        assert [server.call(route, {"weight_dir": "good"}, headers={}).status for route in ROUTES] == [401] * 4
        assert not read
        post(server, "/update_weights", weight_dir="latest")
    assert read == [allowed / "good"]


def test_the_routes_are_off_without_the_flag_which_needs_a_key_and_one_engine(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("JGDN_API_KEY", raising=False)
    with scripted_server(ScriptedEngine(), api_keys=("k",)) as server:
        assert [server.call(route, b"").status for route in ROUTES] == [404] * 4
    for rest, words in [("", "needs --api-key"), (" --api-key k -dp 2", "replicas"), ("/no --api-key k", "a folder")]:
        with pytest.raises(SystemExit):
            flags.parse(f"demo {FLAG} {tmp_path}{rest}".split())
        assert words in capsys.readouterr().err
