"""Times each way to compute a model's layers, alone and with the knobs of its least estimate."""

import statistics
import tempfile
from pathlib import Path

import click

from benchmarks.models import MODELS
from tunery import TuningOptions
from tunery_compiler import extract_tasks, import_model
from tunery_compiler.measuring.kernel_bench import KernelBench
from tunery_compiler.measuring.timing import Rounds, by_turns, median_ratio

_ROUNDS = Rounds(fewest=30, most=600, duration_s=1.0, reverse=False)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, required=True, type=click.Choice(list(MODELS)))
def main(names: tuple[str, ...]) -> None:
    bench = KernelBench(TuningOptions())
    for name in names:
        with tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as scratch:
            model = MODELS[name](Path(scratch))
            shapes = {each: list(array.shape) for each, array in model.inputs.items()}
            tasks = extract_tasks(import_model(model.path, shapes=shapes, threads=1))
        for task in (task for task in tasks if len(task.templates) > 1):
            ways = task.candidates.favourites
            times = by_turns([bench.timer(way) for way in ways], _ROUNDS)
            click.echo(f"{name}: {task.workload.label}")
            for way, own in zip(ways, times, strict=True):
                ms, gain = 1000 * statistics.median(own), median_ratio(times[0], own)
                click.echo(f"  {way.algorithm:<20}{ms:7.3f} ms {gain:5.2f}x")


if __name__ == "__main__":
    main()
