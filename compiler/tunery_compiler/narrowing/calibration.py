"""Runs the float32 model on the user's inputs, for its outputs and for its layers' statistics."""

import contextlib
import functools
import operator
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from tunery.arrays import Array, write_npz
from tunery.documents import SearchProgress
from tunery.errors import InputError, last_line
from tunery_common.host_cpu import allowed_cores
from tunery_compiler.frontend.endless_loops import EndlessLoopError, LoopLimit
from tunery_compiler.narrowing.budget import Budget, NothingToGain
from tunery_compiler.narrowing.inputs import InputFile, Split
from tunery_compiler.narrowing.layers import Layer
from tunery_compiler.narrowing.pieces import PiecewiseModel
from tunery_compiler.narrowing.statistics import Statistics
from tunery_compiler.verification.reference import open_session

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 4  # Each holds the activations of one input.
_SHARE = 0.1  # Of the budget, for each part of the inputs.
_FEWEST_INPUTS = 3  # Of a part, however short the budget.


@dataclass(frozen=True)
class Example:
    inputs: InputFile
    outputs: Path  # The float32 model's.


def width() -> int:
    return min(allowed_cores(), _MOST_THREADS)


def side_by_side(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    with ThreadPoolExecutor(width()) as pool:
        return list(pool.map(function, items))


@contextlib.contextmanager
def in_pieces() -> Iterator[None]:
    try:
        yield
    except NothingToGain:
        raise
    except Exception as error:
        cause = last_line(error)
        raise NothingToGain(f"The model could not be run layer by layer ({cause}).") from error


class Calibration:
    """It uses as many inputs of each part as the budget allows."""

    def __init__(
        self,
        inputs: Split,
        budget: Budget,
        original: Path,
        folder: Path,
        limit: LoopLimit | None = None,
    ) -> None:
        self._inputs, self._budget, self._original, self._folder = inputs, budget, original, folder
        self._done, self._total = 0, len(inputs.fitting + inputs.guiding + inputs.held_out)
        self._limit = limit
        self.run_s = 0.0  # Of the last batch, side by side.

    def examples(self) -> tuple[list[Example], list[Example]]:
        """Those that guide the search, and those that are held out."""
        run = self._reference()

        def example(file: InputFile) -> Example:
            write_npz(path := self._folder / f"outputs{id(file)}.npz", run(file))
            return Example(file, path)

        guiding, held_out = (
            list(chain.from_iterable(self._batches(example, part)))
            for part in (self._inputs.guiding, self._inputs.held_out)
        )
        return guiding, held_out

    def statistics(
        self, pieces: PiecewiseModel, layers: Sequence[Layer]
    ) -> dict[Layer, Statistics]:
        def observe(file: InputFile) -> list[Statistics]:
            values, found = file.read(), []
            try:
                with in_pieces():
                    for layer in layers:
                        values = pieces.up_to(layer, values)
                        found.append(Statistics.of(values[layer.input], layer.channel_axis))
                        values = pieces.through(layer, values)
            except NothingToGain:
                self._reference()(file)  # The file may be at fault.
                raise
            return found

        batches = chain.from_iterable(self._batches(observe, self._inputs.fitting))
        totals = functools.reduce(lambda one, other: list(map(operator.add, one, other)), batches)
        return dict(zip(layers, totals, strict=True))

    def _reference(self) -> Callable[[InputFile], dict[str, Array]]:
        @functools.cache
        def session(optimised: bool) -> Any:
            with contextlib.suppress(InputError):
                return open_session(self._original, None, optimised, limit=self._limit)
            return None

        def run(file: InputFile) -> dict[str, Array]:
            inputs, problem = file.read(), ""
            # Its optimiser breaks some valid models.
            for each in filter(None, map(session, (True, False))):
                names = [output.name for output in each.get_outputs()]
                try:
                    return dict(zip(names, each.run(names, inputs), strict=True))
                except EndlessLoopError as error:
                    message = f"On the calibration file {file.name!r}: {error.message}"
                    raise EndlessLoopError(error.code, message) from error
                except Exception as error:
                    problem = last_line(error)
            message = f"The model cannot run on the calibration file {file.name!r}: {problem}"
            raise InputError("invalid_calibration", message)

        if not (session(True) or session(False)):
            raise NothingToGain("ONNX Runtime cannot load the model to calibrate it.")
        return run

    def _batches(
        self, function: Callable[[InputFile], Result], files: Sequence[InputFile]
    ) -> Iterator[list[Result]]:
        budget, size = self._budget, width()
        end_s = budget.spent_s + _SHARE * budget.total_s
        for first in range(0, len(files), size):
            if first >= _FEWEST_INPUTS and budget.spent_s > end_s:
                self._total -= len(files) - first
                budget.has_cut_short = True
                return
            budget.require()
            start = time.monotonic()
            results = side_by_side(function, files[first : first + size])
            self.run_s, self._done = time.monotonic() - start, self._done + len(results)
            budget.report(SearchProgress(done=self._done, total=self._total))
            yield results
