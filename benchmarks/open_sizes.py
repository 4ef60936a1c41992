"""Makes one artifact with open sizes for each model, and races it on calls of many sizes.

NAMES are models. By default all run.
"""

import multiprocessing
import statistics
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import click

import tunery
from benchmarks import changing_sizes
from benchmarks.models.traffic import TRAFFIC, Inputs, Traffic
from benchmarks.peers import PEERS, check_agreement, peers_of, speed_up
from benchmarks.service import running_service
from benchmarks.tables import print_head, print_row
from benchmarks.timed_job import finished_job
from tunery import Client, Job, JobRequest, TuningOptions
from tunery_common.hardware import detect_hardware
from tunery_compiler.measuring import racing
from tunery_compiler.measuring.timing import Rounds, by_turns, timed

RACE, TYPICAL, FIRST_CALL, MEMORY = TABLES = ("race", "typical", "first-call", "memory")
_OPEN, _FIXED = "untuned", "untuned-fixed"


@dataclass(frozen=True)
class _Subject:
    name: str
    folder: Path
    budget_s: float

    @cached_property
    def traffic(self) -> Traffic:
        self.folder.mkdir(parents=True, exist_ok=True)
        return TRAFFIC[self.name](self.folder)

    @property
    def artifact(self) -> Path:
        return self.folder / ("tuned" if self.budget_s else _OPEN)

    def job(self, label: str) -> Job:
        return Job.model_validate_json((self.folder / f"{label}.json").read_bytes())

    def build(self, client: Client, tables: Sequence[str]) -> None:
        """The untuned jobs come first, while the store has no records for them."""
        upload = client.upload_model(self.traffic.path)

        def run_job(label: str, shapes: Any, tuning: TuningOptions) -> None:
            request = JobRequest(model=upload.id, shapes=shapes, threads=1, tuning=tuning)
            job = finished_job(client, request, f"{self.name}, {label}")
            client.download(job.id, self.folder / label)
            (self.folder / f"{label}.json").write_text(job.model_dump_json())

        if TYPICAL in tables or not self.budget_s:
            run_job(_OPEN, self.traffic.shapes, TuningOptions(trials=0))
        if TYPICAL in tables:
            typical = {spec.name: spec.shape for spec in self.job(_OPEN).inputs}
            run_job(_FIXED, typical, TuningOptions(trials=0))
        if self.budget_s and set(tables) != {TYPICAL}:
            run_job(self.artifact.name, self.traffic.shapes, TuningOptions(budget_s=self.budget_s))


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(list(TRAFFIC)))
@click.option("--table", "tables", multiple=True, default=TABLES, type=click.Choice(TABLES))
@click.option("--budget", default=60.0, help="Seconds of tuning per model, or 0.")
@click.option("--seconds", default=15.0, help="How long each race lasts.")
@click.option("--calls", default=10_000, help="How many calls the table of memory makes.")
@click.option("--keep", type=click.Path(path_type=Path), help="A folder to keep the artifacts in.")
@click.option("--again", is_flag=True, help="Take the artifacts in --keep, and run no job.")
def main(
    names: tuple[str, ...],
    tables: tuple[str, ...],
    budget: float,
    seconds: float,
    calls: int,
    keep: Path | None,
    again: bool,
) -> None:
    if again and not keep:
        raise click.UsageError("--again needs --keep.")
    hardware = detect_hardware()
    click.echo(f"{hardware.cpu}, {hardware.level}, one thread, float32, {budget:g} s of tuning")
    with tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as scratch:
        subjects = [_Subject(n, (keep or Path(scratch)) / n, budget) for n in names or TRAFFIC]
        if not again:
            with running_service(Path(scratch, "home")) as service, Client(service.url) as client:
                for subject in subjects:
                    subject.build(client, tables)
        if RACE in tables:
            _print_races(subjects, seconds)
        if TYPICAL in tables:
            _print_typical(subjects, seconds)
        if FIRST_CALL in tables:
            _print_first_calls(subjects)
        if MEMORY in tables:
            _print_memory(subjects, calls)


def _print_races(subjects: Sequence[_Subject], seconds: float) -> None:
    def run_all(run: racing.Runner, calls: Sequence[Inputs]) -> None:
        for inputs in calls:
            run(inputs)

    print_head("Model", "Calls", racing.TUNERY, *PEERS, "Speed-up", "Error")
    for subject in subjects:
        runners: dict[str, racing.Runner] = {racing.TUNERY: tunery.load(subject.artifact).run}
        runners |= peers_of(subject.traffic.path, subject.traffic.shapes, threads=1)
        for label, calls in subject.traffic.rows.items():
            error = max(check_agreement(runners, inputs)[racing.TUNERY] for inputs in calls)
            timers = [partial(timed, run_all, run, calls) for run in runners.values()]
            readings = by_turns(timers, Rounds(3, 60, seconds))
            times = racing.Times(dict(zip(runners, readings, strict=True)))
            means = (f"{times.ms(name) / len(calls):.1f} ms" for name in runners)
            ratio = speed_up(times, racing.TUNERY)
            print_row(subject.name, label, *means, f"**{ratio:.2f}x**", f"{error:.0e}")


def _print_typical(subjects: Sequence[_Subject], seconds: float) -> None:
    print_head("Model", "Typical size", "Open", "Fixed", "Speed", "Open job", "Fixed job")
    for subject in subjects:
        jobs = [subject.job(label) for label in (_OPEN, _FIXED)]
        shape = jobs[0].inputs[0].shape
        inputs = subject.traffic.inputs_of(*shape)
        runs = {n: partial(tunery.load(subject.folder / n).run, inputs) for n in (_OPEN, _FIXED)}
        times = racing.race(runs, threads=1, limit_s=seconds)
        print_row(
            subject.name,
            " x ".join(map(str, shape)),
            *(f"{times.ms(label):.1f} ms" for label in runs),
            f"**{times.speed_up(_OPEN, over=_FIXED):.2f}x**",
            *(f"{_duration_s(job):.1f} s" for job in jobs),
        )


def _duration_s(job: Job) -> float:
    assert job.finished_at
    return (job.finished_at - job.created_at).total_seconds()


def _print_first_calls(subjects: Sequence[_Subject]) -> None:
    print_head("Model", "New sizes", "Shrinking", "Growing")
    for subject in subjects:
        calls = [inputs for row in subject.traffic.rows.values() for inputs in row]
        figures, path = [], subject.artifact
        for growing in (False, True):
            with _fresh_process() as process:
                ratios = process.submit(changing_sizes.first_calls, path, calls, growing).result()
            figures.append(f"{statistics.median(ratios):.2f}x")
        print_row(subject.name, str(len(ratios)), *figures)


def _print_memory(subjects: Sequence[_Subject], count: int) -> None:
    marks = (1, 5, 10)
    print_head("Model", "Sizes", *(f"After {count // 10 * mark:,} calls" for mark in marks))
    for subject in subjects:
        calls = [subject.traffic.inputs_of(*shape) for shape in subject.traffic.small_shapes]
        with _fresh_process() as process:
            work = process.submit(changing_sizes.resident_bytes, subject.artifact, calls, count)
        sizes = (f"{work.result()[mark - 1] / 1e6:.1f} MB" for mark in marks)
        print_row(subject.name, str(len(calls)), *sizes)


def _fresh_process() -> ProcessPoolExecutor:
    """Here, memory that the peers have freed would hide both growth and page faults."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


if __name__ == "__main__":
    main()
