"""Record the stages and ops of one batch. Every record of every pipeline is made here."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from time import perf_counter
from types import GeneratorType
from typing import Any, NamedTuple

from datafetch.records.log import PROBE, STATS, BatchLog, Entry, OpInfo, pack
from datafetch.records.stages import LOAD
from datafetch.tap.current import current
from datafetch.tap.libraries import params_of
from datafetch.tap.looks import NO_LOOK, Look, Looker
from datafetch.tap.order import Order, reason_for
from datafetch.tap.plan import Plan, Site
from datafetch.tap.probes import Draws, was_written
from datafetch.values.describe import describe

_NOTHING: Any = object()
_new: Any = tuple.__new__


class Call(NamedTuple):
    """An op call, with the entries that it made."""

    label: str
    given: Look
    output: Any
    entries: range
    level: int


class _Frame:
    """A stage or op that is running. One is made for every call, so what few of them get is left to the class."""

    drawn: Any = None
    draws: dict[str, int] | None = None
    event: Any = None
    first_entry = level = 0

    def __init__(self, site: Site | None, depth: int, value: Any, given: Look) -> None:
        self.site = site
        self.depth = depth
        # `last` is what the next op inside is likely to get.
        self.value = self.last = value
        self.given = self.last_look = given
        self.last_site: Site | None = None
        self.inside = self.decode = self.start = self.began = 0.0


class Recorder:
    def __init__(self, order: Order, plan: Plan) -> None:
        self.order, self.plan = order, plan
        self.looker = Looker(order)
        self._depth, self._look = order.depth, self.looker.look
        self.entries: list[Entry] = []
        self.failures: list[int] = []
        self.fault: str | None = None
        self.overhead = self._paused = 0.0
        self.owners: tuple[int, ...] = ()  # the datasets that the present sample passes through
        self.on_loaded: Callable[[Any], None] | None = None
        self.draws: Draws | None = None  # watches the generators, where a scan wants that
        self.mark: Callable[[], Any] | None = None  # records an event on the device
        self.events: list[tuple[int, Any, Any]] = []  # by entry, those before and after it
        self._end_event: Any = None
        self.source: str | None = None  # the present sample's name, where its dataset tells us
        self.calls: list[Call] | None = None  # collected only while a list
        self._stage = self._ops_stage = ""
        self.sample: int | None = None
        self._frame: _Frame | None = None  # the innermost
        self._blamed: tuple[BaseException, int] | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = current.set(self)
        try:
            with self.plan.installed() if self.order.depth or LOAD in self.order.hooks else nullcontext():
                yield
        finally:
            current.reset(token)

    def run(self, stage: str, sample: int | None, function: Callable[..., Any], *args: Any, then: str = "") -> Any:
        """Run a stage and record its output.

        With `then`, this stage ends and that one begins where the first op is entered.
        """
        self._stage, self._ops_stage, self.sample = stage, then or stage, sample
        if self.draws:
            self.guard(self.draws.since)
        frame = self._frame = self._start(_Frame(None, 0, _NOTHING, NO_LOOK))
        try:
            output = function(*args)
        except StopIteration:
            raise
        except Exception as error:
            self.guard(self._stage_failed, frame, error)
            raise
        finally:
            self._frame = None
        self.guard(self._stage_ended, frame, output)
        return output

    def repeat(self, stage: str, sample: int | None, value: Any, like: Entry | None = None) -> None:
        """Record a stage that did nothing to `value`, which the entry `like` has already seen."""
        self.guard(self._repeat, stage, sample, value, like)

    def observe(self, op: Any, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an op and record what it did. This is most of what `light` costs, so `guard` is written out."""
        outer = self._frame
        if outer is None or self.fault:
            return call(*args, **kwargs)
        paused = self._paused = perf_counter()
        try:
            frame = self._enter(outer, op, args, kwargs)
        except Exception as error:
            frame, self.fault = None, reason_for(error)
        if frame is None:
            self.overhead += perf_counter() - paused
            return call(*args, **kwargs)
        self._frame, frame.began = frame, paused - self.overhead
        frame.start = perf_counter()
        self.overhead += frame.start - paused
        try:
            output = call(*args, **kwargs)
        except Exception as error:
            self.guard(self._blame, frame, error)
            raise
        finally:
            self._frame = outer
        paused = self._paused = perf_counter()
        try:
            self._leave(outer, frame, output)
        except Exception as error:
            self.fault = reason_for(error)
        self.overhead += perf_counter() - paused
        return output

    def part_of_loading(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        outer = self._frame
        if outer is None or not self._depth:
            return function(*args)
        frame = self._start(_Frame(Site(function, OpInfo(name, LOAD, {})), 0, _NOTHING, NO_LOOK))
        output = function(*args)
        outer.inside += self.guard(self._add, frame, NO_LOOK) or 0.0
        return output

    def decoded(self, seconds: float) -> None:
        if self._frame:
            self._frame.decode += seconds

    def drew(self, op: object, drawn: Any) -> None:
        frame = self._frame
        if frame and frame.site and frame.site.op is op:
            frame.drawn = drawn

    def guard(self, step: Callable[..., Any], *args: Any) -> Any:
        """Do work of our own: its time is no op's, and its faults are not the run's."""
        if self.fault:
            return None
        self._paused = perf_counter()
        try:
            return step(*args)
        except Exception as error:
            self.fault = reason_for(error)
            return None
        finally:
            self.overhead += perf_counter() - self._paused

    def _start(self, frame: _Frame) -> _Frame:
        if self.mark:
            frame.event = self.guard(self.mark)
        frame.start = perf_counter()
        frame.began = frame.start - self.overhead
        return frame

    def _add(self, frame: _Frame, look: Look, params: dict[str, Any] | None = None, error: str | None = None) -> float:
        duration = self._paused - self.overhead - frame.began
        own = duration - frame.inside - frame.decode
        (given, given_slot, _), (summary, slot, note) = frame.given, look
        # Not Entry(...), whose constructor is written in Python.
        # fmt: off
        self.entries.append(_new(Entry, (
            self._stage, frame.site and frame.site.info, self.sample, frame.depth,
            frame.start, duration if duration > 0.0 else 0.0, own if own > 0.0 else 0.0,
            given, summary, given_slot, slot, params, error, note, frame.draws, frame.decode,
            self._depth >= PROBE and was_written(frame.value, given),
        )))
        # fmt: on
        if self.mark and frame.event is not None and frame.last_site is None:
            self.events.append((len(self.entries) - 1, frame.event, self._end_event))
        return duration

    def _pause(self, frame: _Frame) -> None:
        """A frame's own code stops here. Whatever was drawn since the last call began or ended, it drew."""
        if self.mark:
            self._end_event = self.mark()
        if self.draws and (drawn := self.draws.since()):
            frame.draws = drawn | (frame.draws or {})

    def _stage_ended(self, frame: _Frame, output: Any) -> None:
        if self.mark or self.draws:
            self._pause(frame)
        if self._stage == LOAD and self.on_loaded:
            self.on_loaded(output)
        self._add(frame, self._look(output, self._stage, self._ops_stage))
        if self._stage != self._ops_stage:
            self._repeat(self._ops_stage, self.sample, output, self.entries[-1])

    def _repeat(self, stage: str, sample: int | None, value: Any, like: Entry | None) -> None:
        usable = like is not None and (like.slot is not None or stage not in self.order.hooks)
        summary, slot, note = (like.summary, like.slot, like.note) if like and usable else self._look(value, stage)
        self.entries.append(Entry(stage, None, sample, 0, self._paused, summary=summary, slot=slot, note=note))

    def _stage_failed(self, frame: _Frame, error: BaseException) -> None:
        self._blame(frame, error)
        assert self._blamed
        self.failures.append(self._blamed[1])

    def _enter(self, outer: _Frame, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Frame | None:
        sites = self.plan.sites.get(id(op))
        if not sites or not (args or kwargs):
            return None
        if args:
            value = args[0] if len(args) == 1 else args
        else:
            value = {key: item for key, item in kwargs.items() if key != "force_apply"}
        if type(value) is GeneratorType:
            # A stage of a stream, such as WebDataset's: the ops that it calls are what see samples.
            return None
        if self.mark or self.draws:
            self._pause(outer)
        around = outer.site
        site = outer.last_site = sites[0] if len(sites) == 1 else self._resolve(sites, outer, value)
        if self._stage != self._ops_stage:
            given = self._loaded(outer, value)
        elif self.calls is not None:
            given = self._look(value, LOAD)
        elif not self._depth:
            return None
        elif around and around.trusted and (value is outer.last or _same(value, outer.last)):
            given = outer.last_look
        else:
            given = self._look(value)
        frame = _Frame(site, outer.depth + 1 if around and around.recorded else outer.depth, value, given)
        if self.calls is not None:
            frame.first_entry, frame.level = len(self.entries), outer.level + 1
        if self.mark:
            frame.event = self.mark()
        return frame

    def _loaded(self, frame: _Frame, value: Any) -> Look:
        if self.on_loaded:
            self.on_loaded(value)
        look = self._look(value, LOAD)
        frame.began += self._add(frame, look)
        frame.start, frame.draws, frame.decode, self._stage = self._paused, None, 0.0, self._ops_stage
        return look

    def _resolve(self, sites: list[Site], outer: _Frame, value: Any) -> Site:
        """Which of an object's places is running: the next one that its container has not yet passed."""
        key = (sites[0], outer.site, self._ops_stage, self.owners)
        sites = self.plan.fitting.get(key) or self.plan.fitting.setdefault(key, _fitting(sites, *key[1:]))
        if len(sites) == 1:
            return sites[0]
        last = outer.last_site
        if last in sites and outer.site and outer.site.maps_over_lists and value is not outer.last:
            return last
        return next((site for site in sites if last is None or site.rank > last.rank), sites[0])

    def _leave(self, outer: _Frame, frame: _Frame, output: Any) -> None:
        site = frame.site
        if site is None or type(output) is GeneratorType:
            return
        if self.mark or self.draws:
            self._pause(frame)
        if site.trusted and (output is frame.last or _same(output, frame.last)):
            look = frame.last_look
        else:
            look = self._look(output) if site.recorded or (outer.site and outer.site.trusted) else NO_LOOK
        if not (site.recorded and self._depth):
            outer.inside += frame.inside
        elif self._depth < STATS:
            outer.inside += self._add(frame, look)
        else:
            ran_inside = frame.last_site is not None if site.is_container else None
            params = params_of(site.op, frame.drawn, _same(output, frame.value), ran_inside)
            outer.inside += self._add(frame, look, params)
        outer.last, outer.last_look = output, look
        if self.calls is not None:
            entries = range(frame.first_entry, len(self.entries))
            self.calls.append(Call(site.info.label, frame.given, output, entries, frame.level))

    def _blame(self, frame: _Frame, error: BaseException) -> None:
        """Only the innermost op gets the error, also where a container raises its own from it."""
        cause: BaseException | None = error
        for _ in range(16):
            if cause is None or self._blamed is None:
                break
            if cause is self._blamed[0]:
                return
            cause = cause.__cause__ or cause.__context__
        self._add(frame, NO_LOOK, error=reason_for(error))
        self._blamed = (error, len(self.entries) - 1)

    def look_closer(self, position: int, value: Any) -> None:
        """Give one entry statistics after all, once its batch has turned out to be faulty."""
        if self.order.depth < STATS:
            self.entries[position] = self.entries[position]._replace(summary=describe(value))

    def finish(self, **about: Any) -> BatchLog:
        self._blamed = None  # its traceback would keep the samples alive
        return BatchLog(
            pack(self.entries),
            len(self.entries),
            depth=self.order.depth,
            values=self.looker.values,
            out_of_room=self.looker.out_of_room,
            failures=tuple(self.failures),
            **about,
        )


def _fitting(sites: list[Site], outer: Site | None, stage: str, owners: tuple[int, ...]) -> list[Site]:
    for fits in (
        lambda site: site.section == stage,
        lambda site: site.owner in owners,
        lambda site: site.is_inside(outer),
        lambda site: site.parent is outer,
    ):
        sites = list(filter(fits, sites)) or sites
    return sites


def _same(one: Any, other: Any) -> bool:
    """The same object, or a new tuple of the same objects, as a call with several arguments makes."""
    if one is other:
        return True
    return (
        type(one) is type(other) is tuple
        and len(one) == len(other)
        and all(a is b for a, b in zip(one, other, strict=True))
    )
