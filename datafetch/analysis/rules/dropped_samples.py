"""The dataset holds samples that the loader never reaches.

Why it matters: The model trains on a part of its data, or is scored on a part, and nothing says so.

How it is detected: `__len__` is set against the lists, arrays and tables that the dataset holds, where sample i is seen
to be row i. A sampler is set against the dataset's length, and `drop_last` counts in validation and test, and in
training without shuffling. A stream's workers and ranks together must deliver what the stream holds. A mixture by
`interleave_datasets` is set against its sources. A limit that an attribute states, a list of indices and a share that
another split reads are taken to be meant.

When it can be wrong: The length or the sampler is a limit for a quick run, or a stream filters out just that share.

Fix: Return the number of rows from `__len__`, give a sampler one weight for each sample, keep the last batch in
evaluation, and shard a stream once.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from datafetch.analysis.checks.evidence import Evidence
from datafetch.analysis.checks.rule import Rule, Topic
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey
from datafetch.analysis.signals.own_rows import OwnRows
from datafetch.records.verdicts import SAMPLES, Verdict

# Losing less than this share of the training data, or of the scored data, is only worth a note.
_MUCH_OF_TRAIN, _MUCH_OF_SCORED = 0.1, 0.01
# A mixture is cut at its first source's end by default, and often on purpose. So it must lose this share for a warning.
_MUCH_OF_A_MIXTURE = 0.5
# A second epoch stays within the samples of the first by chance less often than this.
_NO_CHANCE = 1e-4

_Fault = tuple[str, str, list[int]]  # a severity, a message, and the indices that were not reached


class DroppedSamples(Rule):
    code, topic = "dropped-samples", Topic.ORDER
    needs, compares_ranks, spans_splits = "a scan or a peek", True, False

    def begin(self) -> None:
        self._rows = OwnRows()

    def see(self, batch: BatchTrace) -> None:
        self._rows.see(batch, self._extent(batch.loader).get("held", {}))

    def _extent(self, loader: LoaderKey) -> dict[str, Any]:
        extent: dict[str, Any] = self.context.fact(loader, "extent", {})
        return extent

    def conclude(self) -> Iterator[Verdict]:
        for loader in self.context.loaders:
            if not self._extent(loader):
                continue
            self.ran = True
            if self.context.fact(loader, "stream"):
                faults = list(self._of_stream(loader))
            else:
                faults = [*self._of_length(loader), *self._of_sampler(loader), *self._of_last_batch(loader)]
                faults += self._of_mixture(loader)
            for severity, message, indices in sorted(faults, key=lambda fault: fault[0] == "info")[:1]:
                evidence = Evidence.naming(loader, ((index, None) for index in indices))
                yield self.verdict(evidence, severity, message, self._extent(loader)["length"] or 0)

    def _severity(self, loader: LoaderKey, share: float) -> str:
        return "warning" if share >= (_MUCH_OF_TRAIN if loader[0] == "train" else _MUCH_OF_SCORED) else "info"

    def _of_length(self, loader: LoaderKey) -> Iterator[_Fault]:
        held = self._extent(loader).get("held")
        if not held or "beside" in held:
            return
        length, rows = held["length"], held["rows"]
        if not (self._rows.are_read(loader, held) or (held["counts_columns"] and rows > 2 * length)):
            return
        others = (self._extent(other).get("held", {}) for other in self.context.run.facts if other != loader)
        if any(one.get("rows") == rows and one.get("length", 0) + length in (rows - 1, rows) for one in others):
            return
        message = f"{held['dataset']}.__len__ gives {length:,}, but its {held['name']} has {rows:,} rows. "
        if held["limit"] and not held["counts_columns"]:
            yield "info", f"{message}That is sound if {held['limit']} is meant to limit it.", []
        else:
            what = "That is the number of its columns. " if held["counts_columns"] else ""
            message += f"{what}The last {rows - length:,} are never loaded. Return the number of rows."
            yield self._severity(loader, 1 - length / rows), message, []

    def _of_mixture(self, loader: LoaderKey) -> Iterator[_Fault]:
        if mixture := self._extent(loader).get("mixture"):
            rows, lost = mixture["rows"], mixture["rows"] - mixture["reached"]
            message = (
                f"The dataset interleaves sources of {rows:,} rows in all, and ends when the first runs out, so "
                f"{lost:,} rows are never loaded. Pass stopping_strategy='all_exhausted', or concatenate them."
            )
            yield "warning" if lost >= _MUCH_OF_A_MIXTURE * rows else "info", message, []

    def _of_sampler(self, loader: LoaderKey) -> Iterator[_Fault]:
        extent = self._extent(loader)
        sampler, length = extent.get("sampler"), extent["length"]
        if not (sampler and length):
            return
        name, way, population = sampler["name"], sampler["way"], sampler.get("population", length)
        if population < length:
            fix = "Give it one weight for each sample" if "weightless" in sampler else "Build it from this dataset"
            message = f"{name} chooses among the first {population:,} samples only, and never reaches {SAMPLES}. {fix}."
            yield self._severity(loader, 1 - population / length), message, list(range(population, length))
        if weightless := sampler.get("weightless"):
            message = f"{name} gives {weightless:,} of {length:,} samples a weight of 0, so it never draws them. "
            yield (
                "warning" if 0 < length - weightless <= length * _MUCH_OF_TRAIN else "info",
                f"{message}Check that this is meant.",
                [],
            )
        reached = self._reached(loader)
        if reached is None or sampler.get("replicas", 1) > self.context.fact(loader, "world_size", 1):
            return
        missed = np.setdiff1d(np.arange(length), reached)
        share, is_scored = len(missed) / length, loader[0] != "train"
        if way in ("in order", "shuffled") or not len(missed) or not (is_scored or self._stays_within(loader, reached)):
            return
        # Splits may be samplers of one dataset.
        partners = [
            one for one in self.context.run.facts if one != loader and self._extent(one).get("length") == length
        ]
        for elsewhere in (self._reached(one) for one in partners):
            if elsewhere is None or not np.isin(reached, elsewhere).any():
                return
        if way in ("listed", "limited") or (way == "drawn" and not is_scored):
            yield (
                "info",
                f"The sampler never reaches {SAMPLES}. That is sound if it is meant as a subset.",
                missed.tolist(),
            )
        else:
            message = f"{name} does not reach {SAMPLES}. " + (
                "They are not scored. Read evaluation data once, in order."
                if is_scored
                else "The next epoch keeps to the same ones. Let it choose among all, anew in each epoch."
            )
            yield self._severity(loader, share), message, missed.tolist()

    def _of_last_batch(self, loader: LoaderKey) -> Iterator[_Fault]:
        extent = self._extent(loader)
        length, size, way = extent["length"], extent["batch_size"], extent.get("sampler", {}).get("way")
        if not (extent["drop_last"] and length and size and way in ("in order", "shuffled")):
            return
        ranks = extent["sampler"].get("replicas", 1)
        each = -(-length // ranks)
        lost = length - each // size * size * ranks
        if lost <= 0 or (loader[0] == "train" and way == "shuffled" and each >= size):
            return
        start = f"drop_last=True with batches of {size:,} leaves out {lost:,} of {length:,} samples"
        if each < size:
            yield "error", f"{start}, so the loader gives no batch. Use a smaller batch, or keep the last one.", []
        else:
            fix = (
                ", the same in every epoch. Shuffle"
                if loader[0] == "train"
                else ", which are never scored. Turn it off"
            )
            indices = list(range(length - lost, length)) if way == "in order" else []
            yield self._severity(loader, lost / length), f"{start}{fix}.", indices

    def _of_stream(self, loader: LoaderKey) -> Iterator[_Fault]:
        extent, reached = self._extent(loader), self._reached(loader)
        workers, ranks = max(1, self.context.fact(loader, "workers", 0)), self.context.fact(loader, "world_size", 1)
        held, readers = extent.get("held", {}).get("rows") or 0, workers * ranks
        total = max(held, extent["length"] or 0)
        if reached is None or readers == 1 or not extent["batch_size"]:
            return
        slack = readers * (extent["batch_size"] - 1) if extent["drop_last"] else 0
        if len(reached) + slack >= total:
            return
        start = (
            f"The stream holds {total:,} samples, but its {readers} workers and ranks deliver only {len(reached):,}. "
        )
        # Sharding twice, or by the wrong count, leaves an exact fraction. A filter hardly ever does.
        shares = {
            total * part / whole for whole in {workers, ranks, readers, 2 * readers} - {1} for part in (1, whole - 1)
        }
        if any(-slack - readers < len(reached) - share < readers for share in shares):
            yield "warning", f"{start}Shard it once, by the number of all workers of all ranks.", []
        elif len(reached) == total - total % readers:
            yield self._severity(loader, 1 - len(reached) / total), f"{start}Give the remainder to the last shard.", []
        elif extent["length"]:
            yield "info", f"{start}That is sound if it filters them: compare with num_workers=0.", []

    def _reached(self, loader: LoaderKey) -> np.ndarray | None:
        """The index of each sample that a scan's first epoch delivered on any rank, if it ran to its end on all."""
        run = self.context.run
        ends = [ended for key, (_, ended) in run.lengths.items() if key[:3] == (*loader, 0)]
        is_whole = (
            run.is_scan and loader in self.context.loaders and len(ends) == self.context.fact(loader, "world_size", 1)
        )
        indices = self._indices(loader, 0)
        return indices if is_whole and all(ends) and not (indices < 0).any() else None

    def _indices(self, loader: LoaderKey, epoch: int) -> np.ndarray:
        parts = [columns[0] for key, columns in self.context.ledger.items() if key[:3] == (*loader, epoch)]
        return np.concatenate([np.empty(0, np.int64), *parts])

    def _stays_within(self, loader: LoaderKey, reached: np.ndarray) -> bool:
        again, share = np.unique(self._indices(loader, 1)), len(np.unique(reached)) / self._extent(loader)["length"]
        return bool(np.isin(again, reached).all() and share ** len(again) < _NO_CHANCE)
