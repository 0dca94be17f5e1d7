"""The series that vLLM 0.36's example dashboards query, as Prometheus's own parser reads them."""

import math

import pytest

from jgdn.schedule.stats import Stats
from tests.serve.process import eventually
from tests.serve.scripted import ScriptedEngine, scripted_server

REQUEST = [0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680]
TOKEN = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80]
FIRST = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640]
HISTOGRAMS = {
    **{f"request_{name}_time_seconds": REQUEST for name in ("queue", "prefill", "decode")},
    **{f"request_{name}_tokens": [1, 2, 5, 10, 20, 50, 100] for name in ("prompt", "generation", "max_num_generation")},
    "e2e_request_latency_seconds": REQUEST,
    "time_to_first_token_seconds": [*FIRST, 2560],
    "inter_token_latency_seconds": TOKEN,
    "request_time_per_output_token_seconds": TOKEN,
}
OTHERS = {
    "num_requests_running": 1,
    "num_requests_waiting": 2,
    "kv_cache_usage_perc": 0.5,
    "prompt_tokens_total": 30,
    "generation_tokens_total": 9,
    "iteration_tokens_total_count": 4,
    "iteration_tokens_total_sum": 29,
    "request_success_total": 1,
}


def test_every_series_of_the_dashboards_has_its_labels_buckets_and_value():
    engine = ScriptedEngine(run=5, step_seconds=0.01, context=128)
    engine.stats = lambda: Stats(
        running=1, waiting=2, kv_cache_usage=0.5, steps=4, prompt_tokens=30, generation_tokens=9, prefix_cache_hits=10
    )
    with scripted_server(engine) as server:
        server.call("/v1/completions", {"prompt": [1, 2, 3], "max_tokens": 10, "ignore_eos": True})

        def value(name, **labels):
            return server.metric(f"vllm:{name}", model_name="demo", engine="0", **labels)

        assert {name: value(name) for name in OTHERS} == OTHERS
        assert value("request_success_total", finished_reason="length") == 1
        samples = server.samples()
        for name, bounds in HISTOGRAMS.items():
            found = [sample.labels["le"] for sample in samples if sample.name == f"vllm:{name}_bucket"]
            assert list(map(float, found)) == [*bounds, math.inf] and value(f"{name}_count") == 1
        assert (value("request_prompt_tokens_sum"), value("request_generation_tokens_sum")) == (3, 10)
        decoding = value("request_decode_time_seconds_sum")
        assert decoding >= 0.01 and value("request_time_per_output_token_seconds_sum") == pytest.approx(decoding / 9)


def test_statuses_are_counted_by_route_and_no_client_can_add_a_series():
    with scripted_server(ScriptedEngine(), api_keys=("key",)) as server:
        for body, headers in (({"prompt": "x"}, None), ({}, None), ({}, {})):
            server.call("/v1/completions", body, headers)
        for path in ("/health", "/a", "/b/c", "/v1/models/other"):
            server.call(path)
        server.call("/v1/completions", method="PURGE")
        eventually(lambda: server.metric("http_requests_total") == 7)

        def counts(name, *labels):
            return {tuple(map(s.labels.get, labels)): s.value for s in server.samples() if s.name == name}

        assert counts("http_requests_total", "method", "handler", "status") == {
            ("POST", "/v1/completions", "2xx"): 1,
            ("POST", "/v1/completions", "4xx"): 2,
            ("GET", "none", "4xx"): 2,
            ("GET", "/v1/models", "4xx"): 1,
            ("none", "/v1/completions", "4xx"): 1,
        }
        codes = counts("jgdn:http_responses_total", "handler", "code")
        assert [codes["/v1/completions", code] for code in ("200", "400", "401", "405")] == [1, 1, 1, 1]
