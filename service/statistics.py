"""Running totals for one loaded model, as the statistics call of the v2 protocol reports them."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from convserve.service.job import Job


@dataclass
class Duration:
    count: int = 0
    ns: int = 0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.ns += round(seconds * 1e9)


@dataclass
class InferenceStats:
    success: Duration = field(default_factory=Duration)
    fail: Duration = field(default_factory=Duration)
    queue: Duration = field(default_factory=Duration)
    compute_input: Duration = field(default_factory=Duration)
    compute_infer: Duration = field(default_factory=Duration)
    compute_output: Duration = field(default_factory=Duration)
    cache_hit: Duration = field(default_factory=Duration)  # there is no cache, but perf_analyzer reads these
    cache_miss: Duration = field(default_factory=Duration)


class Statistics:
    def __init__(self) -> None:
        self.requests = InferenceStats()
        self.batches: dict[int, Duration] = defaultdict(Duration)
        """By batch size."""
        self.rows = 0
        self.last_inference_ms = 0

    def add_success(self, job: Job[Any], seconds: float) -> None:
        self.requests.success.add(seconds)
        self.requests.queue.add(job.queue_seconds)
        self.requests.compute_input.add(job.decode_seconds)
        self.requests.compute_infer.add(job.inference_seconds)
        self.requests.compute_output.add(0)  # a run includes fetching its outputs
        self.rows += job.rows
        self.last_inference_ms = time.time_ns() // 1_000_000
