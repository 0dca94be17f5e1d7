"""What the engine counts."""

from dataclasses import dataclass, field


@dataclass
class Stats:
    """Gauges, then counters since start-up."""

    running: int = 0
    waiting: int = 0
    kv_cache_usage: float = 0.0  # the fraction of pages that requests hold
    steps: int = 0
    prompt_tokens: int = 0
    generation_tokens: int = 0
    images_encoded: int = 0  # runs of the vision tower
    preemptions: int = 0
    prefix_cache_queries: int = 0  # in tokens
    prefix_cache_hits: int = 0
    drafts: int = 0  # rows verified with at least one draft
    draft_tokens: int = 0
    accepted_tokens: int = 0
    accepted_by_position: list[int] = field(default_factory=list)
    compilations_after_ready: int = 0
