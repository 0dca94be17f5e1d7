"""Prometheus series under vLLM's names, which dashboards and routers read, and a periodic log line."""

import asyncio
import copy
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily

from jgdn.engine.results import Usage
from jgdn.schedule.stats import Stats
from serve.api.routes import COMPUTING, GENERATING

log = logging.getLogger("jgdn.serve.stats")

LOG_SECONDS = 5.0

# Series: (the field of Stats, its help text).
_GAUGES = {
    "vllm:num_requests_running": ("running", "Requests that hold a slot."),
    "vllm:num_requests_waiting": ("waiting", "Requests that wait for a slot."),
    "vllm:kv_cache_usage_perc": ("kv_cache_usage", "The fraction of KV pages that requests hold, from 0 to 1."),
}
_COUNTERS = {
    "vllm:prompt_tokens": ("prompt_tokens", "Prompt tokens."),
    "vllm:prompt_tokens_cached": ("prefix_cache_hits", "Prompt tokens that came from the prefix cache."),
    "vllm:generation_tokens": ("generation_tokens", "Generated tokens."),
    "vllm:num_preemptions": ("preemptions", "Requests that were preempted."),
    "vllm:prefix_cache_queries": ("prefix_cache_queries", "Tokens looked up in the prefix cache."),
    "vllm:prefix_cache_hits": ("prefix_cache_hits", "Tokens found in the prefix cache."),
    "vllm:spec_decode_num_drafts": ("drafts", "Sequences of draft tokens that were verified."),
    "vllm:spec_decode_num_draft_tokens": ("draft_tokens", "Draft tokens that were verified."),
    "vllm:spec_decode_num_accepted_tokens": ("accepted_tokens", "Draft tokens that were accepted."),
    "jgdn:steps": ("steps", "Passes through the model."),
    "jgdn:images_encoded": ("images_encoded", "Passes through the vision tower."),
    "jgdn:compilations_after_ready": ("compilations_after_ready", "Programs compiled after start-up."),
}

# vLLM's buckets, since a query that sums over servers is right only if theirs are the same.
_REQUEST = 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680
_SLOW = 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80
_FIRST_TOKEN = 0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, *_SLOW, 160, 640, 2560
_NEXT_TOKEN = 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, *_SLOW
_TOKENS = [step * 10**power for power in range(9) for step in (1, 2, 5)]  # up to the context's length

_UNCOUNTED = "/health", "/metrics", "/version"
_COUNTED = {"/", "/openapi.json", "/v1/models", *GENERATING, *COMPUTING}
_METHODS = "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"


class HttpMetrics:
    """Requests by route and status. A client cannot add a series, since unknown paths and methods count as `none`."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        labels = ["method", "handler"]
        self._classes = Counter("http_requests", "Requests, as 2xx to 5xx.", [*labels, "status"], registry=registry)
        self._codes = Counter("jgdn:http_responses", "Requests, by status.", ["handler", "code"], registry=registry)
        name, text = "http_request_duration_seconds", "From arrival to the response's end."
        self._seconds = Histogram(name, text, labels, buckets=(0.1, 0.5, 1), registry=registry)

    def observe(self, method: str, path: str, status: int, seconds: float) -> None:
        if path not in _UNCOUNTED:
            route = next((each for each in (path, path.rpartition("/")[0]) if each in _COUNTED), "none")
            method = method if method in _METHODS else "none"
            self._classes.labels(method, route, f"{status // 100}xx").inc()
            self._codes.labels(route, status).inc()
            self._seconds.labels(method, route).observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class Metrics:
    """One engine's series."""

    def __init__(self, model_name: str, max_model_len: int, stats: Callable[[], Stats]) -> None:
        self._labels = {"model_name": model_name, "engine": "0"}
        self._stats = stats
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        histogram, tokens = self._histogram, [bound for bound in _TOKENS if bound <= max_model_len]
        self._first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN)
        self._between = histogram("inter_token_latency_seconds", "Between a request's steps.", _NEXT_TOKEN)
        self._per_token = histogram("request_time_per_output_token_seconds", "A request's mean.", _NEXT_TOKEN)
        self._whole = histogram("e2e_request_latency_seconds", "From arrival to the end.")
        self._queued = histogram("request_queue_time_seconds", "Waiting for a slot.")
        self._inference = histogram("request_inference_time_seconds", "From getting a slot to the last token.")
        self._prefill = histogram("request_prefill_time_seconds", "From getting a slot to the first token.")
        self._decode = histogram("request_decode_time_seconds", "From the first token to the last.")
        self._prompt = histogram("request_prompt_tokens", "A request's prompt tokens.", tokens)
        self._computed = histogram("request_prefill_kv_computed_tokens", "Those that were not cached.", tokens)
        self._generated = histogram("request_generation_tokens", "A request's generated tokens.", tokens)
        self._longest = histogram("request_max_num_generation_tokens", "The longest of `n` replies.", tokens)
        labels = [*self._labels, "finished_reason"]
        self._finished = Counter("vllm:request_success", "Requests that ended.", labels, registry=self._registry)
        for reason in ("stop", "length", "abort", "error", "repetition"):
            self._finished.labels(**self._labels, finished_reason=reason)

    def first_token(self, seconds: float, queue_seconds: float) -> None:
        self._first_token.observe(seconds)
        self._queued.observe(queue_seconds)

    def next_tokens(self, seconds: float) -> None:
        self._between.observe(seconds)

    def finished(self, reason: str, seconds: float) -> None:
        self._finished.labels(**self._labels, finished_reason=reason).inc()
        self._whole.observe(seconds)

    def completed(self, usage: Usage, to_first_token: float, since_first_token: float) -> None:
        self._prefill.observe(prefill := max(0, to_first_token - usage.queue_seconds))
        self._decode.observe(since_first_token)
        self._inference.observe(prefill + since_first_token)
        if usage.completion_tokens > 1:
            self._per_token.observe(since_first_token / (usage.completion_tokens - 1))
        self._prompt.observe(usage.prompt_tokens)
        self._computed.observe(usage.prompt_tokens - usage.cached_tokens)
        self._generated.observe(usage.completion_tokens)

    def all_completed(self, most_tokens: int) -> None:
        self._longest.observe(most_tokens)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def families(self) -> list[Metric]:
        return list(self._registry.collect())

    def collect(self) -> Iterator[Metric]:
        """The engine's own counts, read at each scrape."""
        stats, labels, values = self._stats(), list(self._labels), list(self._labels.values())
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (field, text) in table.items():
                series = family(name, text, labels=labels)
                series.add_metric(values, getattr(stats, field))
                yield series
        name, text = "vllm:spec_decode_num_accepted_tokens_per_pos", "Accepted draft tokens by position."
        by_position = CounterMetricFamily(name, text, labels=[*labels, "position"])
        for position, count in enumerate(stats.accepted_by_position):
            by_position.add_metric([*values, str(position)], count)
        yield by_position
        by_step = SummaryMetricFamily("vllm:iteration_tokens_total", "Tokens computed in a step.", labels=labels)
        by_step.add_metric(values, stats.steps, stats.prompt_tokens - stats.prefix_cache_hits + stats.generation_tokens)
        yield by_step

    async def log_forever(self) -> None:
        """Logs one line every few seconds, and none while idle."""
        before, then = copy.copy(self._stats()), time.monotonic()
        while True:
            await asyncio.sleep(LOG_SECONDS)
            stats, now = copy.copy(self._stats()), time.monotonic()
            if stats.steps != before.steps or stats.running or stats.waiting:
                log.info(status_line(before, stats, now - then))
            before, then = stats, now

    def _histogram(self, name: str, text: str, buckets: Sequence[float] = _REQUEST) -> Histogram:
        histogram = Histogram(f"vllm:{name}", text, list(self._labels), buckets=buckets, registry=self._registry)
        return histogram.labels(**self._labels)


def render_replicas(replicas: Mapping[str, Sequence[Metric]]) -> bytes:
    """Several replicas' series in one page, told apart by the label `replica`."""
    merged: dict[str, Metric] = {}
    for replica, families in replicas.items():
        for family in families:
            samples = [sample._replace(labels={**sample.labels, "replica": replica}) for sample in family.samples]
            merged.setdefault(family.name, Metric(family.name, family.documentation, family.type)).samples += samples
    return generate_latest(SimpleNamespace(collect=merged.values))


def status_line(before: Stats, after: Stats, seconds: float) -> str:
    def added(field: str) -> int:
        return getattr(after, field) - getattr(before, field)

    parts = [
        f"prompt {added('prompt_tokens') / seconds:.0f} tokens/s",
        f"generation {added('generation_tokens') / seconds:.0f} tokens/s",
        f"{after.running} running",
        f"{after.waiting} waiting",
        f"KV cache {after.kv_cache_usage:.0%}",
    ]
    if added("prefix_cache_queries"):
        parts.append(f"prefix hits {added('prefix_cache_hits') / added('prefix_cache_queries'):.0%}")
    if added("draft_tokens"):
        parts.append(f"drafts accepted {added('accepted_tokens') / added('draft_tokens'):.0%}")
        parts.append(f"{1 + added('accepted_tokens') / added('drafts'):.2f} tokens a step")
    return ", ".join(parts)
