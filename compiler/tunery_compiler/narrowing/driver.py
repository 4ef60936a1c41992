"""From a float32 model and calibration inputs to the narrowed model, with its accuracy."""

import gc
import itertools
import math
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from tunery.arrays import Array, describe_npz
from tunery.constants import DEFAULT_MAX_ERROR
from tunery.documents import Accuracy, SearchProgress, accuracy
from tunery.documents.accuracy import LayerPrecision
from tunery.documents.manifest import NARROWED
from tunery_common.processes import return_freed_memory
from tunery_compiler.frontend.expansions.registry import MICROSOFT
from tunery_compiler.frontend.source import Narrowing, Source
from tunery_compiler.graph.passes.lower.narrow_products import MOST_ROWS_FOR_NARROW_WEIGHTS
from tunery_compiler.importing import import_source
from tunery_compiler.kernels.micro import multiplies_bfloat16
from tunery_compiler.measuring.artifact_race import rounded
from tunery_compiler.measuring.executor import Executor
from tunery_compiler.measuring.forked import CallFailed
from tunery_compiler.narrowing.budget import Budget, NothingToGain
from tunery_compiler.narrowing.builds import Builder
from tunery_compiler.narrowing.calibration import Calibration, Example
from tunery_compiler.narrowing.float_model import FloatModel
from tunery_compiler.narrowing.inputs import split
from tunery_compiler.narrowing.layers import Layer, layers_of, pinned
from tunery_compiler.narrowing.pieces import PiecewiseModel
from tunery_compiler.narrowing.search import PlanSearch
from tunery_compiler.narrowing.sensitivity import Sensitivity
from tunery_compiler.narrowing.statistics import Statistics
from tunery_compiler.narrowing.writing import NarrowWriter, Plan, save_whole
from tunery_compiler.target import Target
from tunery_compiler.tuning.job import TuningJob
from tunery_compiler.tuning.model import ImportedModel

CALIBRATING, CHOOSING = "calibrating", "choosing precisions"

_SHARE_BESIDE_TUNING = 0.8  # Of the budget, at most.


def narrowed_source(source: Source, path: Path) -> Source:
    """Its outputs are not the user's sample outputs, which are those of the float32 model."""
    return replace(
        source,
        model=path,
        params=None,
        sample_outputs=None,
        narrowing=None,
        is_converted=source.params is not None,
        is_narrowed=True,
    )


def narrow(
    model: ImportedModel,
    executor: Executor | None,
    job: TuningJob,
    folder: Path,
    enter: Callable[[str], None],
    report: Callable[[SearchProgress], None],
) -> ImportedModel:
    """The model to tune and build, whose file is then in `folder`. It may be the same model."""
    request, target = model.source.narrowing, model.program.target
    assert request is not None
    share = 1 if job.options.trials == 0 else _SHARE_BESIDE_TUNING
    budget = Budget(share * job.options.fixed_budget_s, job.cores.clock, report)
    result = Accuracy(
        error=0,
        limit=request.max_error or DEFAULT_MAX_ERROR,
        limit_is_default=request.max_error is None,
        times_are_estimates=executor is None,
    )
    with tempfile.TemporaryDirectory() as scratch:
        try:
            search = _Narrowing(model, request, budget, result, Path(scratch))
            save_whole(search.run(executor, job, enter), folder)
        except NothingToGain as nothing:
            result.float32_reason = str(nothing)
        except CallFailed as failure:
            budget.has_cut_short |= failure.status == "timeout"
            result.float32_reason = f"The model could not be measured. {failure.message}"
    result.seconds = round(budget.spent_s, 3)
    result.cut_short_at_s = job.options.fixed_budget_s if budget.has_cut_short else None
    if result.float32_reason:
        return replace(model, accuracy=result)
    # With none of the search's kernels, so that the file alone repeats the build.
    narrowed = import_source(narrowed_source(model.source, folder / NARROWED), target)
    return replace(narrowed, accuracy=result, original=model.source, origin=model.origin)


class _Narrowing:
    """It fills in the `result` as it goes, so that an early end leaves what was found."""

    def __init__(
        self,
        model: ImportedModel,
        request: Narrowing,
        budget: Budget,
        result: Accuracy,
        folder: Path,
    ) -> None:
        function = model.program.functions[0]
        if function.is_random or function.defaults or model.program.labels:
            raise NothingToGain(
                "Tunery cannot narrow a model with random operators, optional inputs or labels."
            )
        self._model, self._request, self._budget = model, request, budget
        self._result, self._folder = result, folder
        self._float = FloatModel(model.source, folder)
        self._layers = layers_of(self._float)
        self._pinned = pinned(self._layers, request.keep_float32, self._float)
        self._note(tuple("float32" for _ in self._layers))

    def run(self, executor: Executor | None, job: TuningJob, enter: Callable[[str], None]) -> Path:
        """Returns the chosen plan's file."""
        model, layers, budget, folder = self._model, self._layers, self._budget, self._folder
        if not layers:
            is_fused = any(n.domain.startswith(MICROSOFT) for n in self._float.graph.node)
            raise NothingToGain(
                "The model has no convolution or matrix product with float32 weights"
                + (", other than any that ONNX Runtime has fused." if is_fused else ".")
            )
        if len(self._pinned) == len(layers):
            raise NothingToGain("All of the model's layers are to be kept in float32.")
        enter(CALIBRATING)
        inputs, is_mxnet = split(self._request.calibration), model.source.params is not None
        original = self._float.path if is_mxnet else model.source.model
        calibration = Calibration(inputs, budget, original, folder, model.source.loop_limit)
        guiding, held_out = calibration.examples()
        # Labels seldom change, so the last layer's result stands in for them.
        outputs = model.program.functions[0].variant.outputs
        kept = [spec.name for spec in outputs if spec.dtype.startswith("float")]
        kept = [name for name in kept if name not in self._float.constants]
        pieces = PiecewiseModel(
            self._float, layers, kept + [layers[-1].output] * (len(kept) < len(outputs))
        )
        seen = calibration.statistics(pieces, layers)

        enter(CHOOSING)
        writer, numbers = NarrowWriter(self._float, seen), itertools.count()
        choices = {layer: self._choices(layer, seen[layer]) for layer in layers}
        if not any(choices.values()):
            target, precision = model.program.target.hardware.name, self._request.precision
            raise NothingToGain(f"No layer has a kernel in {precision} that is faster on {target}.")
        errors = Sensitivity(pieces, writer, choices, budget).squared_errors(
            inputs.fitting, calibration.run_s
        )
        del pieces
        gc.collect()
        return_freed_memory()

        def write(plan: Plan) -> Source:
            writer.save(plan, path := folder / f"plan{next(numbers)}.onnx")
            return narrowed_source(model.source, path)

        budget.require()
        start_s = budget.spent_s
        builder = Builder(model, executor, job.cores, budget, _typical(guiding), folder)
        trial_s, limit = budget.spent_s - start_s, self._result.limit
        search = PlanSearch(builder, write, choices, guiding, held_out, limit, budget, trial_s)
        trial = None
        try:
            trial, error = search.run(errors)
        finally:
            self._result.plans = search.plans(trial)
        self._note(trial.plan)
        result = self._result
        result.error, result.measured_error = error.bound, error.measured
        result.outputs, result.held_out_inputs = error.described(), error.inputs
        result.speedup = rounded(search.float32_s / trial.seconds)
        return trial.source.model

    def _choices(self, layer: Layer, seen: Statistics) -> list[LayerPrecision]:
        if layer in self._pinned or not seen.is_usable:
            return []
        found = _possible(layer, seen, self._model.program.target)
        asked = self._request.precision
        return [each for each in found if asked == "auto" or each.startswith(asked)]

    def _note(self, plan: Plan) -> None:
        self._result.layers = [
            accuracy.Layer(
                name=layer.name,
                operator=layer.node.op_type,
                precision=precision,
                pinned=layer in self._pinned,
            )
            for layer, precision in zip(self._layers, plan, strict=True)
        ]


def _possible(layer: Layer, seen: Statistics, target: Target) -> list[LayerPrecision]:
    """The precisions that have a kernel for it."""
    has_few_rows = layer.is_dense and seen.rows <= MOST_ROWS_FOR_NARROW_WEIGHTS * seen.calls
    has_kernel: dict[LayerPrecision, bool] = {
        "bfloat16": multiplies_bfloat16(target) and (layer.groups == 1 or layer.shape[1] > 1),
        "int8": True,
        "int8_rows": layer.is_dense,
        "bfloat16_weights": has_few_rows,
        "int8_weights": has_few_rows,
    }
    return [precision for precision, is_there in has_kernel.items() if is_there]


def _typical(examples: list[Example]) -> Mapping[str, Array]:
    """The inputs of the median size."""

    def size(example: Example) -> int:
        return sum(math.prod(each.shape) for each in describe_npz(example.inputs.path))

    return sorted(examples, key=size)[len(examples) // 2].inputs.read()
