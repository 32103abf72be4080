"""Run Lightning's three transfer hooks, and record them with the batch that they belong to."""

from __future__ import annotations

import dataclasses
import functools
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import torch

from datafetch.integrations.instrumented import guarded
from datafetch.integrations.lightning.loops import running_split
from datafetch.integrations.torch.envelope import failure_note
from datafetch.ops.declared import Stages
from datafetch.ops.discovery import OpFinder
from datafetch.ops.graph import OpGraph
from datafetch.ops.marking import Mark, marked
from datafetch.recording.devices import HOST_TIMED, DeviceClock
from datafetch.recording.probes import Draws
from datafetch.recording.recorder import Recorder
from datafetch.recording.request import FOLLOW_UP, RecordRequest
from datafetch.records.log import PROBE, STATS, BatchLog, Origin, Timing
from datafetch.records.stages import COLLATE, PER_BATCH, PER_BATCH_ON_DEVICE, PER_SAMPLE_ON_DEVICE
from datafetch.session.arrivals import MOST_WAITING, Arrival, Signature, best_matches
from datafetch.session.observers import Delivery, Observers
from datafetch.values.finite import is_finite
from datafetch.values.generators import (
    device_generators,
    get_states,
    global_generators,
    owned_generators,
    restore_states,
)
from datafetch.values.reach import attributes_of

BEFORE, MOVE, AFTER = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"
Hook = Callable[..., Any]


def is_default(hook: Any) -> bool:
    """Whether this is Lightning's own placeholder, which it would not call."""
    hook = hook.func if isinstance(hook, functools.partial) else hook
    return hook is None or getattr(hook, "__qualname__", "").startswith("DataHooks.")


class _Claim(NamedTuple):
    """One loader's part of the batch that the transfer hooks have got."""

    origin: Origin
    log: BatchLog | None
    path: tuple[Any, ...] = ()  # to this loader's part of a combined batch


class Transfers:
    """Matches the batches that reach the transfer hooks with those that loaders delivered, and records the hooks.

    The thread that iterates a loader, which may be a prefetcher's, calls `begin` and `arrived`. The Trainer's thread
    calls the rest. There is no lock: arrivals join a queue at one end, and are claimed from the other.
    """

    def __init__(self, sink: Observers) -> None:
        self.sink = sink
        self.own_before = False  # whether the datamodule defines on_before_batch_transfer
        self.paths: dict[str, list[tuple[Any, ...]]] = {}  # by split, where a batch combines several loaders
        self._waiting: dict[tuple[str, int | None], deque[Arrival]] = {}
        self._latest: dict[tuple[str, int | None], Arrival] = {}  # the one that was claimed last
        self.current: list[Origin] = []  # what the batch that the model has now is made of
        self._claimed: list[_Claim] = []
        self._moved, self._clock = 0.0, DeviceClock()
        self._graphs: dict[tuple[str, str, bool], OpGraph] = {}  # by hook, split and whether it may read tensors
        self._generators: dict[tuple[str, str], dict[str, Any]] = {}

    def has_per_batch_hook(self, trainer: Any) -> bool:
        return self.own_before or not is_default(getattr(trainer.lightning_module, BEFORE, None))

    def begin(self, origin: Origin) -> None:
        self._graphs.clear()
        self._generators.clear()
        # A combined loader restarts its shorter parts while their last batch still waits.
        if origin.split not in self.paths:
            self._waiting.pop((origin.split, origin.loader), None)
            self._latest.pop((origin.split, origin.loader), None)

    def end(self) -> None:
        self._clock.read(wait=True)
        self._waiting.clear()
        self._latest.clear()
        self._graphs.clear()
        self._generators.clear()

    def arrived(self, arrival: Arrival) -> None:
        self._waiting.setdefault(arrival.origin[:2], deque(maxlen=MOST_WAITING)).append(arrival)

    def claim_next(self, split: str) -> list[Origin]:
        """Take each loader's oldest batch, for a step that pulled it from the iterator past the transfer hooks."""
        return [waiting.popleft().origin for key, waiting in list(self._waiting.items()) if waiting and key[0] == split]

    def _claim(self, trainer: Any, batch: Any, loader: int) -> list[_Claim]:
        """Take the arrivals that a batch is made of out of those that wait."""
        split = running_split(trainer)
        is_example = batch is not None and batch is getattr(trainer.lightning_module, "example_input_array", None)
        if split is None or is_example:
            return []
        claimed = []
        for number, path in enumerate(self.paths[split]) if split in self.paths else [(loader, ())]:
            part = _part_at(batch, path)
            # A collate function may give None for a step to be skipped, and that batch is used up too.
            arrival = self._take((split, number), part) if part is not None or not path else None
            if arrival is None and not path and self._waiting.get((split, None)):
                arrival = self._take((split, None), part)  # an iterable has regrouped its loader's batches
            if arrival and part is not None:
                claimed.append(_Claim(arrival.origin, arrival.log, path))
        return claimed

    def _take(self, key: tuple[str, int | None], batch: Any) -> Arrival | None:
        """The arrival that a batch is or was copied from, or else the oldest. Any before it were skipped."""
        waiting, latest = self._waiting.get(key, deque()), self._latest.get(key)
        # A thread may add to the queue meanwhile.
        candidates = list(waiting)
        if len(candidates) != 1 or (latest and latest.signature.is_alive):
            matches = best_matches([*candidates, *filter(None, [latest])], Signature(batch))
            if matches and matches[0] is latest:
                return latest  # the loader repeats its batches
            for _ in range(candidates.index(matches[0]) if matches else 0):
                waiting.popleft()
        if not candidates:
            return None
        self._latest[key] = waiting.popleft()
        return self._latest[key]

    def run(
        self, trainer: Any, name: str, owner: Any, hook: Hook, declare: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Run the hook that Lightning would have run, after any stages that `declare` gives."""
        if name == MOVE:
            began = perf_counter()
            batch = hook(batch, *args, **kwargs)
            self._moved = perf_counter() - began
            return batch
        if name == BEFORE:
            loader = args[0] if args else kwargs.get("dataloader_idx", 0)
            self._claimed = guarded(self.sink, self._claim, trainer, batch, loader) or []
            self.current = [arrival.origin for arrival in self._claimed]
        claimed, split = self._claimed, running_split(trainer)
        if name == AFTER:
            self._claimed = []
        stages = declare(split, batch) if declare and split and name == AFTER else None
        own = None if is_default(hook) else lambda value: hook(value, *args, **kwargs)
        step = _HookCall(
            name, own, stages, bool(declare), type(owner).__name__, moved=self._moved if name == AFTER else 0.0
        )
        seen = claimed and claimed[0].log is not None and (name == AFTER or step.hook)
        if claimed and not seen and step.does_work:
            return self._run_unrecorded(trainer, owner, claimed, step, batch)
        request = self.sink.request(FOLLOW_UP) if seen else None
        if request and all(claim.log and claim.log.screen for claim in claimed):
            request = request.after_screening(does_work=step.does_work)
        graph = guarded(self.sink, self._graph, trainer, request, owner, step) if request else None
        if graph and name == AFTER and step.does_work and trainer.strategy.root_device.type not in ("cpu", "cuda"):
            self.sink.note(HOST_TIMED)
        return self._record(request, graph, claimed, step, batch) if request and graph else step(batch)

    def _run_unrecorded(self, trainer: Any, owner: object, claimed: list[_Claim], step: _HookCall, batch: Any) -> Any:
        """Run a hook for a batch that has no records. A journal gets the states of the generators that it drew from."""
        request = self.sink.request(0)
        if not (request and request.journal and guarded(self.sink, self._graph, trainer, request, owner, step)):
            return step(batch)
        prefix = f"{step.name}:"
        before = guarded(self.sink, get_states, step.generators, prefix) or {}
        batch = step(batch)
        after = guarded(self.sink, get_states, step.generators, prefix) or before
        for claim in claimed:
            self._add_states(claim, {name: state for name, state in before.items() if after[name] != state})
            finite = guarded(self.sink, is_finite, part := _part_at(batch, claim.path))
            for policy in () if finite is None else [session.policy for session in self.sink.sessions]:
                guarded(self.sink, policy.finite_after if finite else policy.not_finite, claim.origin, part, step.stage)
        return batch

    def _add_states(self, claim: _Claim, states: dict[str, bytes]) -> None:
        for session in self.sink.sessions if states else ():
            session.policy.add_states(claim.origin, states)

    def _graph(self, trainer: Any, request: RecordRequest, owner: object, step: _HookCall) -> OpGraph:
        name, split, is_close = step.name, running_split(trainer) or "", request.depth >= STATS
        graph = self._graphs.get((name, split, is_close))
        if graph is None or not graph.refresh():
            # A model's modules hold weights and metrics, which change at each step and may be on a device.
            is_model = isinstance(owner, torch.nn.Module)
            graph = OpGraph(lambda tensor: is_close or (tensor.is_cpu and not is_model))
            self._graphs[name, split, is_close] = graph
            if step.stages:
                step.stages.find_ops(graph, PER_SAMPLE_ON_DEVICE, PER_BATCH_ON_DEVICE)
            if step.hook:
                OpFinder(graph, step.stage).in_owner(owner)
                # The user's own function, past any wrapper of ours, so that its statements are traced.
                graph.other_callables.append(object.__getattribute__(owner, name))
            if step.does_work:
                self._generators[name, split] = _generators(
                    graph, owner if step.hook else None, trainer.strategy.root_device
                )
        step.generators = self._generators.get((name, split), {})
        return graph

    def _record(
        self, request: RecordRequest, graph: OpGraph, claimed: list[_Claim], step: _HookCall, batch: Any
    ) -> Any:
        recorder = Recorder(request, graph)
        recorder.guard(_prepare, recorder, step)
        if step.does_work:
            recorder.record_event = recorder.guard(self._clock.marker, batch)
        try:
            batch = recorder.record(step.recorded, recorder, batch)
        except Exception as error:
            logs = self._deliver(recorder, claimed, step, None)
            if logs and logs[0].failures:
                error.add_note(failure_note(logs[0]))
            raise
        self._deliver(recorder, claimed, step, batch)
        return batch

    def _deliver(self, recorder: Recorder, claimed: list[_Claim], step: _HookCall, batch: Any) -> list[BatchLog]:
        logs: list[BatchLog] = recorder.guard(_logs, recorder, claimed, step, batch) or []
        if logs and recorder.events:
            recorder.guard(self._clock.read_later, logs[0], recorder.events, recorder.request.depth >= STATS)
        if recorder.fault:
            self.sink.fail(recorder.fault)
        for claim in claimed:
            self._add_states(claim, step.states)
        for log in logs:
            self.sink.deliver(Delivery(log.origin, log))
        return logs


@dataclasses.dataclass
class _HookCall:
    """What one transfer hook does to a batch."""

    name: str
    hook: Callable[[Any], Any] | None
    stages: Stages | None
    declared: bool  # whether the datamodule has an InputTransform
    owner: str  # the name of the class that defines the hook
    moved: float = 0.0  # the seconds that the move to the device took
    generators: dict[str, Any] = dataclasses.field(default_factory=dict)  # those that it may draw from
    states: dict[str, bytes] = dataclasses.field(default_factory=dict)

    @property
    def stage(self) -> str:
        return PER_BATCH if self.name == BEFORE else PER_BATCH_ON_DEVICE

    @property
    def does_work(self) -> bool:
        """Whether any code of the user's runs in it."""
        return bool(self.hook or self.stages)

    def __call__(self, batch: Any) -> Any:
        batch = self.stages(batch) if self.stages else batch
        return self.hook(batch) if self.hook else batch

    def recorded(self, recorder: Recorder, batch: Any) -> Any:
        stages = self.stages
        if stages and stages.per_sample is not None:
            batch = [
                recorder.run_stage(PER_SAMPLE_ON_DEVICE, at, stages.per_sample, one) for at, one in enumerate(batch)
            ]
        if stages and stages.collate is not None:
            batch = recorder.run_stage(COLLATE, None, stages.collate, batch)
        batch = recorder.run_stage(self.stage, None, self._per_batch, batch)
        if self.declared and self.name == BEFORE and recorder.entries:
            recorder.entries.pop()  # the stage's own output came from the worker
        return batch

    def _per_batch(self, batch: Any) -> Any:
        if self.stages and self.stages.per_batch is not None:
            batch = self.stages.per_batch(batch)
        if self.hook is None:
            return batch
        # Beside declared stages a hook is one more op; without them it is the stage.
        return (_as_op(self.name, self.owner)(batch, hook=self.hook)) if self.declared else self.hook(batch)


@functools.cache
def _as_op(name: str, owner: str) -> Hook:
    """An op that calls a hook. It is the same object for each batch, so that it has one node."""
    return marked(lambda batch, hook: hook(batch), Mark(name, owner))


def _generators(graph: OpGraph, owner: object, device: torch.device) -> dict[str, Any]:
    held = {
        name: item
        for name, item in attributes_of(owner).items()
        if "Generator" in type(item).__name__ or "Random" in type(item).__name__
    }
    ops = {node.info.label: node.op for node in graph.nodes}
    return global_generators() | device_generators(device) | owned_generators(ops | held)


def _prepare(recorder: Recorder, step: _HookCall) -> None:
    generators = step.generators
    restore_states(generators, recorder.request.restore, f"{step.name}:")
    step.states = get_states(generators, f"{step.name}:")
    if recorder.request.depth >= PROBE and generators:
        recorder.draws = Draws(generators)
        if recorder.statements:
            recorder.statements.draws = Draws(generators)


def _logs(recorder: Recorder, claimed: list[_Claim], step: _HookCall, batch: Any) -> list[BatchLog]:
    """The outputs of a combined batch go to their own loaders; ops that saw all of it belong to none."""
    parts = [_part_at(batch, arrival.path) for arrival in claimed]
    if not claimed[0].path:
        return [_log(recorder, claimed[0], step, batch)]
    whole = _Claim(claimed[0].origin._replace(loader=None), None)
    if any(part is None for part in parts) or not recorder.entries or recorder.entries[-1].op:
        return [_log(recorder, whole, step, batch)]
    recorder.entries.pop()
    logs = [_log(recorder, whole, step, None)] if recorder.entries else []
    for arrival, part in zip(claimed, parts, strict=True):
        alone = Recorder(recorder.request, OpGraph())
        alone.repeat(step.stage, None, part)
        logs.append(_log(alone, arrival, step, part))
    return logs


def _log(recorder: Recorder, arrival: _Claim, step: _HookCall, batch: Any) -> BatchLog:
    finite = recorder.check_finite(batch) if batch is not None and step.does_work else None
    timing, samples = Timing(ours=recorder.overhead, transfer=step.moved), arrival.log and arrival.log.about_samples()
    about = {"generators": step.states, "timing": timing, "origin": arrival.origin, "finite": finite}
    return recorder.finish(follows=True, **about, **samples or {})


def _part_at(value: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        if not isinstance(value, dict | list | tuple):
            return None
        try:
            value = value[key]
        except (LookupError, TypeError):
            return None
    return value
