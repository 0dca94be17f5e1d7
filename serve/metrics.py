"""Prometheus series under vLLM's names, which dashboards and routers read, and a periodic log line."""

import asyncio
import copy
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from jgdn.engine.results import Usage
from jgdn.schedule.stats import Stats

log = logging.getLogger("jgdn.serve")

LOG_SECONDS = 5.0

# Series: (the field of Stats, its help text).
_GAUGES = {
    "vllm:num_requests_running": ("running", "Requests that hold a slot."),
    "vllm:num_requests_waiting": ("waiting", "Requests that wait for a slot."),
    "vllm:kv_cache_usage_perc": ("kv_cache_usage", "The fraction of KV pages that requests hold, from 0 to 1."),
}
_COUNTERS = {
    "vllm:prompt_tokens": ("prompt_tokens", "Prompt tokens."),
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
_SECONDS = [round(step * 10**power, 4) for power in range(-3, 4) for step in (1, 1.5, 2, 3, 5, 7.5)]
_TOKENS = [step * 10**power for power in range(7) for step in (1, 2, 5)]


class Metrics:
    def __init__(self, model_name: str, stats: Callable[[], Stats]) -> None:
        self._name = model_name
        self._stats = stats
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._between = self._histogram("inter_token_latency_seconds", "Between steps that gave a request tokens.")
        self._whole = self._histogram("e2e_request_latency_seconds", "From arrival to the end.")
        self._queued = self._histogram("request_queue_time_seconds", "Waiting for a slot.")
        self._prefill = self._histogram("request_prefill_time_seconds", "From getting a slot to the first token.")
        self._decode = self._histogram("request_decode_time_seconds", "From the first token to the last.")
        self._prompt = self._histogram("request_prompt_tokens", "A request's prompt tokens.", _TOKENS)
        self._generated = self._histogram("request_generation_tokens", "A request's generated tokens.", _TOKENS)
        self._longest = self._histogram("request_max_num_generation_tokens", "The longest of `n` replies.", _TOKENS)
        labels = ["model_name", "finished_reason"]
        finished = Counter("vllm:request_success", "Requests that ended.", labels, registry=self._registry)
        self._finished = {why: finished.labels(model_name, why) for why in ("stop", "length", "abort", "error")}

    def first_token(self, seconds: float, queue_seconds: float) -> None:
        self._first_token.observe(seconds)
        self._queued.observe(queue_seconds)

    def next_tokens(self, seconds: float) -> None:
        self._between.observe(seconds)

    def finished(self, reason: str, seconds: float) -> None:
        self._finished[reason].inc()
        self._whole.observe(seconds)

    def completed(self, usage: Usage, to_first_token: float, since_first_token: float) -> None:
        self._prefill.observe(max(0, to_first_token - usage.queue_seconds))
        self._decode.observe(since_first_token)
        self._prompt.observe(usage.prompt_tokens)
        self._generated.observe(usage.completion_tokens)

    def all_completed(self, most_tokens: int) -> None:
        self._longest.observe(most_tokens)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def families(self) -> list[Metric]:
        return list(self._registry.collect())

    def collect(self) -> Iterator[Metric]:
        """The engine's own counts, read at each scrape."""
        stats = self._stats()
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (field, text) in table.items():
                series = family(name, text, labels=["model_name"])
                series.add_metric([self._name], getattr(stats, field))
                yield series
        name, text = "vllm:spec_decode_num_accepted_tokens_per_pos", "Accepted draft tokens by position."
        by_position = CounterMetricFamily(name, text, labels=["model_name", "position"])
        for position, count in enumerate(stats.accepted_by_position):
            by_position.add_metric([self._name, str(position)], count)
        yield by_position

    async def log_forever(self) -> None:
        """Logs one line every few seconds, and none while idle."""
        before, then = copy.copy(self._stats()), time.monotonic()
        while True:
            await asyncio.sleep(LOG_SECONDS)
            stats, now = copy.copy(self._stats()), time.monotonic()
            if stats.steps != before.steps or stats.running or stats.waiting:
                log.info(status_line(before, stats, now - then))
            before, then = stats, now

    def _histogram(self, name: str, text: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
        histogram = Histogram(f"vllm:{name}", text, ["model_name"], buckets=buckets, registry=self._registry)
        return histogram.labels(self._name)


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
