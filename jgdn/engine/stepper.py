"""One turn of the engine: plan a step, launch it, then read the step before it while the device works."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any

import jax
import numpy as np

from jgdn.common.table import DECODE, NOT_FINITE, Bucket, StepResult
from jgdn.common.transfers import EncodeImage
from jgdn.device.runner import Flight, Named, Runner
from jgdn.device.sampler import Scores
from jgdn.engine.multi_step import StepCounter
from jgdn.engine.output import DEAD_END, Output
from jgdn.engine.results import Logprobs, Update
from jgdn.errors import Aborted, EngineError, RequestError
from jgdn.schedule.request import Request
from jgdn.schedule.scheduler import ScheduledStep, Scheduler

log = logging.getLogger("jgdn")

MASK_SECONDS = 0.01  # how long a step waits for grammars before it goes on without their rows
LAUNCH_SECONDS = 0.025  # enough for the host to plan and launch a step
NOT_FINITE_LOGITS = "The model gave logits that are not finite. Its weights or activations overflow on this input."


class Stepper:
    """Runs steps, on the engine's thread. `wake` has that thread take another turn, and may be called from any."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        counter: StepCounter,
        outputs: dict[Request, Output],
        wake: Callable[[], None],
    ) -> None:
        self.runner, self.scheduler, self.stats = runner, scheduler, scheduler.stats
        self._counter, self._outputs, self._wake = counter, outputs, wake
        self._launched: tuple[ScheduledStep, Flight] | None = None
        self._began = 0.0  # about when the device began the call in flight
        self._prefill_seconds: dict[Bucket, float] = {}  # as last seen
        self._image_patches = deque([0, 0], maxlen=2)  # that the tower reads for the step in flight, and for the next

    @property
    def steps_awaited(self) -> float:
        """How much work this turn may wait for. An image counts as the largest steps that its patches would fill."""
        return 1 + (self._image_patches[0] + self._image_patches[1]) / self.scheduler.buckets[-1].tokens

    @property
    def is_idle(self) -> bool:
        scheduler = self.scheduler
        return not (self._launched or scheduler.running or (scheduler.waiting and not scheduler.is_paused))

    def add(self, output: Output) -> None:
        if self.runner.unavailable_reason:
            self._fail(output, EngineError(self.runner.unavailable_reason))
            return
        self.scheduler.add(output.request)
        self._ask_grammar(output, [])

    def remove(self, request: Request, *, remember: bool = False) -> None:
        self.scheduler.remove(request, remember=remember)
        self._outputs.pop(request, None)
        self._publish()

    def abort(self, output: Output) -> None:
        """A reply that is under way ends with its next token. Any other request fails."""
        if output.request.slot >= 0 and output.request.generated:
            output.is_aborted = True
        else:
            self._fail(output, Aborted("The engine was paused before this request could go on. Send it again."))

    def turn(self) -> bool:
        """False if there was nothing to do."""
        if self._launched and self._is_too_early(self._launched[1]):
            time.sleep(0.001)
            return True
        last, self._launched = self._launched, None
        read_first = last and self.scheduler.next_step_may_be_wasted(last[1].steps)
        plan = None if read_first else self.scheduler.plan()
        if plan:
            self._transfer(plan)
            constrained = any(request.masks for request in plan.requests)
            alternatives = max((request.params.logprobs or 0 for request in plan.requests), default=0)
            if not constrained and self.runner.can_multi_step(plan.table.bucket, alternatives):
                left = max(request.limit - request.length for request in plan.requests)
                steps = max(1, min(self._counter.steps(plan.table.bucket), left))
                flight = self.runner.multi_step(plan.table, steps, _named_tokens(plan))
                self._load_admitted(plan)  # in time: one that waits for its image has no row in these steps
            else:
                flight = self.runner.forward(plan.table)
                self._load_admitted(plan)
                # A grammar needs the last step's tokens and drafts. The device is busy with `forward` meanwhile.
                if constrained and last:
                    self._read(*last)
                    last = None
                self.runner.finish(flight, self._gather_masks(plan) if constrained else None, _named_tokens(plan))
            self._launched = plan, flight
            self._began = self._began if last else time.monotonic()
            self.stats.steps += flight.steps
        for transfer in self.scheduler.pool.take_transfers():
            self.runner.transfer(transfer)
        if last:
            self._read(*last)
        self._publish()
        return bool(plan or last)

    def close(self) -> None:
        self._launched = None
        self.runner.close()

    def _is_too_early(self, flight: Flight) -> bool:
        """The step after a long prefill step is planned late, so that a request that comes meanwhile can be in it."""
        seconds = self._prefill_seconds.get(flight.table.bucket, 0)
        due = self._began + seconds - max(LAUNCH_SECONDS, seconds / 4)
        return time.monotonic() < due and not flight.result.is_ready()

    def _transfer(self, plan: ScheduledStep) -> None:
        self._image_patches.append(sum(len(t.patches) for t in plan.transfers if isinstance(t, EncodeImage)))
        for transfer in plan.transfers:
            self.runner.transfer(transfer)

    def _load_admitted(self, plan: ScheduledStep) -> None:
        """Only the sampler and the drafter read these tables, so they are sent while the model's layers run."""
        for request in plan.admitted:
            if request.row["penalised"]:
                self.runner.load_penalties(request.slot, *request.penalty_tables(self.runner.vocab_size))
            if (history := self.runner.cache.history) is not None:
                self.runner.load_history(request.slot, request.history(history.shape[1]))

    def _ask_grammar(self, output: Output, taken: Sequence[int]) -> None:
        if output.constraint is None:
            return
        try:
            output.request.masks = output.constraint.masks(taken, output.drafted_paths())
            output.request.masks.add_done_callback(lambda _: self._wake())
        except Exception as error:
            self._fail(output, error)

    def _gather_masks(self, plan: ScheduledStep) -> np.ndarray:
        """A row whose masks are late is allowed no token, so the device leaves it unchanged."""
        asked = [(row, request, request.masks) for row, request in plan.live() if request.masks and plan.yields(row)]
        wait([future for *_, future in asked], MASK_SECONDS)
        masks = self.runner.all_allowed(plan.table.bucket)
        for row, request, future in asked:
            if not future.done():
                masks[row] = 0
                continue
            try:
                allowed = future.result()[: plan.table.bucket.width if plan.table.rows["kind"][row] == DECODE else 1]
                if not allowed[0].any():
                    raise RequestError(DEAD_END)
                masks[row, : len(allowed)] = allowed
            except Exception as error:
                self._fail(self._outputs[request], error)
        return masks

    def _read(self, plan: ScheduledStep, flight: Flight) -> None:
        steps = flight.results()
        self._counter.read(plan.table.bucket, flight.steps, now := time.monotonic())
        if plan.table.bucket.prefill:
            self._prefill_seconds[plan.table.bucket] = now - self._began
        self._began = now
        scores, prompt = None if flight.logprobs is None else flight.scores(), jax.device_get(flight.prompt_logprobs)
        kinds, yields = plan.table.rows["kind"].tolist(), plan.table.rows["samples"].tolist()
        for row, request in plan.live():
            request.in_flight -= yields[row]
            if kinds[row] != DECODE and request.scores_prompt:
                self._score_prompt(self._outputs[request], plan.table.rows[row], prompt)
        for step, results in enumerate(steps):
            for row, request in plan.live():
                result, output = StepResult.of(results[row]), self._outputs[request]
                if result.accepted == NOT_FINITE:
                    self._fail(output, EngineError(NOT_FINITE_LOGITS))
                elif result.accepted:
                    nodes = step, row, result.path[: result.accepted]
                    self._take(output, result, _asked_logprobs(request, scores, nodes) if scores else None)

    def _score_prompt(self, output: Output, row: Any, scores: tuple[np.ndarray, np.ndarray]) -> None:
        count = output.request.params.prompt_logprobs
        assert output.prompt_logprobs is not None and count is not None
        values, ids = (x[row["start"] : row["start"] + row["length"] - row["samples"]] for x in scores)
        if np.isfinite(values).all():  # placed by position, since a prompt that was preempted is prefilled again
            output.prompt_logprobs[row["position"] + 1 :] = _logprobs(values, ids, count)
        else:
            self._fail(output, EngineError(NOT_FINITE_LOGITS))

    def _take(self, output: Output, result: StepResult, scores: list[Logprobs] | None) -> None:
        request, stats, accepted, offered = output.request, self.stats, result.tokens[: result.accepted], result.offered
        try:
            update = output.take(accepted, offered, scores, last_node=result.path[result.accepted - 1])
        except Exception as error:
            self._fail(output, error)
            return
        output.drafts, output.parents = result.drafts, result.parents

        stats.generation_tokens += len(update.tokens)
        stats.drafts += offered > 0
        stats.draft_tokens += offered
        for position in range(min(len(update.tokens), len(accepted) - 1)):
            stats.accepted_tokens += 1
            stats.accepted_by_position[position] += 1
        if update.finish_reason:
            self.remove(request, remember=bool(update.tokens) and not output.stopped_by_host)
        self._send(output, update)
        if request in self._outputs:
            self._ask_grammar(output, accepted)

    def _fail(self, output: Output, error: Exception) -> None:
        self.remove(output.request)
        self._send(output, Update((), output.usage(), error=error))

    def _send(self, output: Output, update: Update) -> None:
        try:
            output.sink(update)
        except Exception:
            log.exception("Dropping a request whose sink raised")
            self.remove(output.request)

    def _publish(self) -> None:
        pool = self.scheduler.pool
        self.stats.running, self.stats.waiting = len(self.scheduler.running), len(self.scheduler.waiting)
        self.stats.kv_cache_usage = pool.pages_in_use / pool.pages


def _named_tokens(plan: ScheduledStep) -> Named:
    return {row: request.params.logprob_token_ids for row, request in plan.live() if request.params.logprob_token_ids}


def _asked_logprobs(request: Request, scores: Scores, nodes: tuple[int, int, list[int]]) -> list[Logprobs] | None:
    count, named = request.params.logprobs, request.params.logprob_token_ids
    if count is None:
        return None
    values, ids = scores.values[nodes], scores.ids[nodes]
    if named:
        values, ids = np.c_[values[:, :1], scores.named[nodes]], np.tile(named, (len(ids), 1))
    return _logprobs(values, ids, len(named) or count)


def _logprobs(values: np.ndarray, ids: np.ndarray, count: int) -> list[Logprobs]:
    return [
        Logprobs(row[0], tuple(zip(top, row[1:], strict=False)))
        for row, top in zip(values[:, : 1 + count].tolist(), ids[:, :count].tolist(), strict=True)
    ]
