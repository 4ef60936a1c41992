"""Counts the trials that each tuner needs on workloads that its store has never seen.

Every candidate of those workloads is timed first. The tuners then search these tables, with many
seeds, so that all meet the same times and the best is known.
"""

import contextlib
import random
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.models import MODELS
from tunery.documents import TuningOptions
from tunery_common.cores import Cores
from tunery_common.hardware import detect_hardware
from tunery_common.records import Record
from tunery_compiler import RecordFile, extract_tasks, import_model, tune
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.measuring import timing
from tunery_compiler.measuring.forked import Forked
from tunery_compiler.measuring.kernel_bench import KernelBench
from tunery_compiler.measuring.runner import Outcome, Runner, Timed
from tunery_compiler.tuning.job import TuningJob
from tunery_compiler.tuning.model import ImportedModel
from tunery_compiler.tuning.records.local_stores import MemoryStore
from tunery_compiler.tuning.session import TuningSession
from tunery_compiler.tuning.tasks import Task

Table = dict[Candidate, float]  # Times, as multiples of the default's.

_STORED = ("resnet18", "resnet50", "mobilenet_v2", "minilm")
_HELD_OUT = [name for name in MODELS if name not in _STORED]
_PER_MODEL, _FEWEST_CANDIDATES, _LEAST_SHARE = 4, 20, 0.01
_NEAR, _RETIMED = 1.05, 1.10


class Contender(NamedTuple):
    options: TuningOptions
    is_warm: bool
    seeds: int


_CONTENDERS = {
    "rank, warm": Contender(TuningOptions(loss_type="rank"), True, 5),
    "rank, cold": Contender(TuningOptions(loss_type="rank"), False, 5),
    "reg, warm": Contender(TuningOptions(loss_type="reg"), True, 5),
    "reg, cold": Contender(TuningOptions(loss_type="reg"), False, 5),
    "ga": Contender(TuningOptions(tuner="ga"), False, 40),
    "random": Contender(TuningOptions(tuner="random"), False, 40),
}


@click.command(help=__doc__)
@click.option("--budget", default=60.0, help="Seconds of tuning for each model of the store.")
def main(budget: float) -> None:
    with tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as scratch:
        folder = Path(scratch)
        past = stored_records(folder, budget)
        tasks = held_out(folder, past)
        report({task: timed_table(task) for task in tasks}, past, folder)


def stored_records(folder: Path, budget_s: float) -> list[Record]:
    records = RecordFile(folder / "records.jsonl")
    for name in _STORED:
        tune(_imported(name, folder), records, TuningOptions(budget_s=budget_s))
    return records.records


def held_out(folder: Path, past: Sequence[Record]) -> list[Task]:
    """A seeded draw of those that matter. None has a stored shape, even with another epilogue."""
    seen = [record.workload | {"epilogue": None} for record in past]
    draw, drawn = random.Random(1), []
    for name in _HELD_OUT:
        tasks = extract_tasks(_imported(name, folder))
        total = sum(task.calls * task.default.cycles for task in tasks)
        eligible = [
            task
            for task in tasks
            if task.subject.workload | {"epilogue": None} not in seen
            and len(task.candidates) >= _FEWEST_CANDIDATES
            and task.calls * task.default.cycles >= _LEAST_SHARE * total
        ]
        drawn += draw.sample(eligible, min(_PER_MODEL, len(eligible)))
        seen += [task.subject.workload | {"epilogue": None} for task in drawn]
    return drawn


def _imported(name: str, folder: Path) -> ImportedModel:
    model = MODELS[name](folder)
    shapes = {name: array.shape for name, array in model.inputs.items()}
    return import_model(model.path, shapes=shapes, threads=1)


class _Survey:
    def ratios(self, default: Candidate, candidates: list[Candidate]) -> list[float]:
        bench = KernelBench(TuningOptions())
        bench.prepare(candidates)

        def ratio(candidate: Candidate, repeat: int) -> float:
            ours, theirs = bench.timer(candidate), bench.timer(default)
            return timing.seconds(lambda: ours() / theirs(), TuningOptions(repeat=repeat))

        # The least of many timings is too low, so those that come close are timed again.
        rough = [ratio(candidate, 3) for candidate in candidates]
        limit = _RETIMED * min(rough)
        return [ratio(c, 15) if r < limit else r for c, r in zip(candidates, rough, strict=True)]


def timed_table(task: Task) -> Table:
    with contextlib.closing(Forked(_Survey, threads=1)) as survey:
        ratios = survey.call(3600, _Survey.ratios, task.default, list(task.candidates))
    return dict(zip(task.candidates, ratios, strict=True))


class _Near(Exception):
    """A tuner has proposed a candidate that is near the best."""


class _Replay(Runner):
    """A runner that looks the times up. The default is every tuner's start, and no proposal."""

    batch_size = 1

    def __init__(self, table: Table, default: Candidate) -> None:
        self._table, self._default = table, default
        self._limit = _NEAR * min(table[c] for c in table if c != default)
        self.proposals = 0

    def prepare(self, candidates: Sequence[Candidate], timeout_s: float) -> None:
        pass

    def check(self, candidate: Candidate, timeout_s: float) -> Outcome:
        return Outcome("ok")

    def measure(self, candidate: Candidate, best: Timed | None, timeout_s: float) -> Outcome:
        if candidate != self._default:
            self.proposals += 1
            if self._table[candidate] <= self._limit:
                raise _Near
        return Outcome("ok", self._table[candidate])


def mean_proposals(
    task: Task, table: Table, past: Sequence[Record], contender: Contender, folder: Path
) -> float:
    counts = []
    for seed in range(contender.seeds):
        options = contender.options.model_copy(update={"seed": seed, "early_stopping": len(table)})
        store, replay = MemoryStore(past if contender.is_warm else ()), _Replay(table, task.default)
        session = TuningSession([task], store, TuningJob(options, Cores(folder)))
        with contextlib.suppress(_Near):
            session.run(replay, lambda _: None)
        counts.append(replay.proposals)
    return statistics.mean(counts)


def report(tables: dict[Task, Table], past: Sequence[Record], folder: Path) -> None:
    click.echo(f"{detect_hardware().cpu}, one thread, {len(past)} stored records")
    click.echo(f"Proposals until one is within {_NEAR - 1:.0%} of the best. rank and reg are xgb.")
    _row("Workload", "near/all", "default", *_CONTENDERS)
    proposals, missed = [], []
    for task, table in tables.items():
        best, workload = min(table.values()), task.workload
        counts = [mean_proposals(task, table, past, c, folder) for c in _CONTENDERS.values()]
        near = sum(ratio <= _NEAR * best for ratio in table.values())
        label = f"{workload.operator} {workload.weight_shape} > {workload.output_shape}"
        _row(label, f"{near}/{len(table)}", f"{table[task.default] / best:.2f}", *counts)
        proposals.append(counts)
        if table[task.default] > _NEAR * best:
            missed.append([1 + count for count in counts])
    at_once = [[1.0] * len(_CONTENDERS)] * (len(tables) - len(missed))
    for label, rows in (
        ("Mean proposals", proposals),
        ("Mean trials, the default first", missed + at_once),
        ("The same, where the default is not near", missed),
    ):
        _row(f"{label} ({len(rows)})", "", "", *map(statistics.mean, zip(*rows, strict=True)))


def _row(label: str, *cells: str | float) -> None:
    texts = (cell if isinstance(cell, str) else f"{cell:.1f}" for cell in cells)
    click.echo(f"{label:<46}" + "".join(f"{text:>11}" for text in texts))


if __name__ == "__main__":
    main()
