"""The inputs to verify with, and the outputs to expect."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array, read_npz
from tunery.documents import InputTensor
from tunery.errors import InputError, last_line
from tunery_common.limits import limits_without_a_service
from tunery_common.shape_sets import ShapeSet
from tunery_compiler.frontend.endless_loops import EndlessLoopError, LoopLimit, loop_limit
from tunery_compiler.frontend.loading import load_graph
from tunery_compiler.frontend.optional_inputs import read_defaults
from tunery_compiler.frontend.randomness import STATE
from tunery_compiler.frontend.source import Source
from tunery_compiler.verification.caches import with_own_cache
from tunery_compiler.verification.comparison import compare
from tunery_compiler.verification.generated_inputs import input_guesses, with_samples
from tunery_compiler.verification.limited_session import LimitedSession
from tunery_compiler.verification.reference_model import ReferenceModel, has_loops, reference_model
from tunery_compiler.verification.sizes import Sizes, sizes_of, with_typical

SAMPLE_OUTPUTS = "sample outputs"
UNOPTIMISED, IN_FLOAT64 = "with its optimiser off", "in float64"

_MOST_STATES = 32  # An output that is the same with so many does not depend on the draws.


@dataclass(frozen=True)
class Case:
    inputs: dict[str, Array]
    expected: dict[str, Array]
    origin: Literal["samples", "generated"]
    reference: str
    source: Source  # If its file is a conversion, that does not last.
    others: tuple["Case", ...] = ()  # At other values of the open sizes.
    random_operators: tuple[str, ...] = ()  # ONNX Runtime has the artifact's draws for them.
    unsampled: tuple[str, ...] = ()  # Sample outputs of other draws, which ONNX Runtime's replace.
    loops_have_ended: bool = True  # In a run of ONNX Runtime's on these inputs.

    @property
    def at_every_size(self) -> tuple["Case", ...]:
        return self, *self.others

    def run(self, altered: bytes | None = None, times: int = 1) -> Iterator[dict[str, Array]]:
        """Its model, or an `altered` one, on its inputs and with the optimiser off."""
        return run_model(self.source.model, self.inputs, altered, times, self.source.loop_limit)


def reference_case(source: Source, graph: ir.Graph | None = None) -> Case:
    return Reference(source, graph).typical_case()


class Reference:
    """For one set of shapes. Only generated inputs need the graph, which is loaded if need be."""

    def __init__(self, source: Source, graph: ir.Graph | None = None) -> None:
        self._source, self._graph = source, graph
        self._samples = read_npz(source.sample_inputs) if source.sample_inputs else None
        self._session: Any = None
        optional = [spec.name for spec in source.inputs if spec.optional]
        self._defaults = read_defaults(source.model, optional)
        if self._samples is not None:
            self._samples = self._with_defaults(self._samples)
        self._name = ""
        if self._graph is None and not source.is_converted and has_loops(source.model):
            self._graph = load_graph(source).graph
        if self._graph is not None:
            limits = source.limits or limits_without_a_service()
            limit = loop_limit(self._graph, self._samples or {}, limits)
            self._source = replace(source, loop_limit=limit)

    @property
    def inputs(self) -> list[InputTensor]:
        """The samples' sizes are the typical ones."""
        if self._samples is None:
            return self._source.inputs
        return with_typical(self._source.inputs, sizes_of(self._source.inputs, self._samples))

    def typical_case(self) -> Case:
        source, samples = self._source, self._samples
        if samples is not None and source.sample_outputs:
            return self._sampled_case(samples, read_npz(source.sample_outputs))
        return self._computed_case()

    def can_load(self) -> bool:
        for optimised in (True, False):
            if self._session is None:
                with contextlib.suppress(InputError):
                    self._load(optimised)
        return self._session is not None

    def case_at(self, sizes: Sizes) -> Case:
        """The model must be loaded. It raises an InputError if ONNX Runtime rejects the sizes."""
        inputs = with_typical(self._source.inputs, sizes)
        guesses = self._guesses(inputs)
        if self._samples is not None:
            guesses = with_samples(guesses, inputs, self._samples)
        # Where an error comes from floats' values, the samples' own are the only remedy.
        has_only_floats = all(np.dtype(spec.dtype).kind == "f" for spec in inputs)
        most_errors = (2 if self._samples else 1) if has_only_floats else None
        found = _most_finite(self._session, guesses, most_errors=most_errors)
        return self._case(*found, "generated")

    def _sampled_case(self, inputs: dict[str, Array], outputs: dict[str, Array]) -> Case:
        case = Case(inputs, outputs, "samples", SAMPLE_OUTPUTS, self._source)
        if self._source.loop_limit:  # So that an endless one fails before the budget is spent.
            case = replace(case, loops_have_ended=self._own_case is not None)
        try:
            model = self._model
        except InputError:
            return case
        indices = {n: indices_of(n, outputs[n], labels) for n, labels in model.strings.items()}
        case = replace(case, expected=outputs | indices, random_operators=model.random_operators)
        if model.random_operators and (own := self._own_case):
            return self._without_other_draws(case, own)
        return case

    @cached_property
    def _own_case(self) -> Case | None:
        """None if ONNX Runtime cannot run the model."""
        try:
            return self._computed_case()
        except EndlessLoopError:
            raise
        except InputError:
            return None

    def _without_other_draws(self, sampled: Case, own: Case) -> Case:
        """No artifact can give a sample output that these inputs leave to chance."""

        def differing(names: Iterable[str], outputs: Mapping[str, Array]) -> set[str]:
            return {n for n in names if compare({n: outputs[n]}, {n: own.expected[n]}).mismatch}

        names = list(own.expected)
        unexplained = missed = differing(names, sampled.expected)
        for number in range(1, _MOST_STATES):
            if not unexplained:
                break
            with contextlib.suppress(Exception):  # Other draws may give sizes that do not fit.
                found = self._session.run(names, own.inputs | {STATE: np.full(2, number, np.int64)})
                varying = differing(unexplained, dict(zip(names, found, strict=True)))
                unexplained = unexplained - varying
        drawn = tuple(name for name in names if name in missed - unexplained)
        if len(drawn) == len(names):
            return replace(own, unsampled=drawn)
        expected = sampled.expected | {name: own.expected[name] for name in drawn}
        return replace(sampled, expected=expected, unsampled=drawn)

    def _computed_case(self) -> Case:
        try:
            return self._onnxruntime_case(optimised=True)
        except EndlessLoopError:
            raise
        except InputError:  # Its optimiser breaks some valid models.
            return self._onnxruntime_case(optimised=False)

    def _case(
        self,
        inputs: dict[str, Array],
        expected: dict[str, Array],
        origin: Literal["samples", "generated"],
    ) -> Case:
        random = self._model.random_operators
        return Case(inputs, expected, origin, self._name, self._source, random_operators=random)

    @cached_property
    def _model(self) -> ReferenceModel:
        with _loading(self._source.model):
            return reference_model(self._source.model, [spec.name for spec in self._source.inputs])

    def _with_defaults(self, samples: dict[str, Array]) -> dict[str, Array]:
        arrays = self._defaults | samples
        if problem := self._defaults and ShapeSet(self._source.inputs).misfit(arrays):
            message = f"The samples lack an input whose default does not fit. {problem}"
            raise InputError("invalid_samples", message)
        return arrays

    def _onnxruntime_case(self, optimised: bool) -> Case:
        self._load(optimised)
        if self._samples is None:
            found = _most_finite(self._session, self._guesses(self.inputs))
            return self._case(*found, "generated")
        found = _most_finite(self._session, [self._samples], are_samples=True)
        return self._case(*found, "samples")

    def _load(self, optimised: bool) -> None:
        self._session = None  # Two copies of the weights may not fit.
        self._session = open_session(
            self._source.model, self._model.altered, optimised, limit=self._source.loop_limit
        )
        self._name = onnxruntime_name(self._source, "" if optimised else UNOPTIMISED)

    def _guesses(self, inputs: list[InputTensor]) -> Iterator[dict[str, Array]]:
        if self._graph is None:
            self._graph = load_graph(self._source).graph
        shapes = {spec.name: spec.typical_shape for spec in inputs}
        fitting = {n: array for n, array in self._defaults.items() if [*array.shape] == shapes[n]}
        for generated in input_guesses(self._graph, inputs):
            guess = with_own_cache(self._session, generated)
            yield guess
            if fitting:  # An optional input is often a setting, which few values suit.
                yield guess | fitting


def indices_of(name: str, strings: Array, labels: Sequence[int | str]) -> Array:
    try:
        found = [labels.index(each) for each in strings.ravel().tolist()]
    except ValueError as error:
        message = f"Sample {name!r} holds a value that is none of the model's labels ({error})."
        raise InputError("invalid_samples", message) from error
    return np.array(found, np.int64).reshape(strings.shape)


def onnxruntime_name(source: Source, manner: str) -> str:
    # A fault of the conversion would be on both sides.
    file = "on Tunery's conversion from MXNet" * source.is_converted
    file = "on the narrowed model" if source.is_narrowed else file
    return " ".join(filter(None, ["onnxruntime", import_onnxruntime().__version__, manner, file]))


def run_model(
    model: Path,
    inputs: Mapping[str, Array],
    altered: bytes | None = None,
    times: int = 1,
    limit: LoopLimit | None = None,
) -> Iterator[dict[str, Array]]:
    """With the optimiser off."""
    altered = altered or reference_model(model, inputs).altered
    session = open_session(model, altered, optimised=False, limit=limit)
    names = [output.name for output in session.get_outputs()]
    for _ in range(times):
        yield dict(zip(names, session.run(names, inputs), strict=True))


def import_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read on import.
    import onnxruntime

    return onnxruntime


def open_session(
    model: Path,
    altered: bytes | None,
    optimised: bool = True,
    keeps_memory: bool = True,
    limit: LoopLimit | None = None,
) -> Any:
    """`altered` is run in place of the file, with the external data that lies beside that."""
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = keeps_memory
    if not optimised:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Its quicker ways with quantised models round otherwise, and can overflow on some CPUs.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.add_session_config_entry("session.x64quantprecision", "1")
    look_for_data_beside(model, options)
    with _loading(model):
        session = runtime.InferenceSession(
            altered or str(model), options, providers=["CPUExecutionProvider"]
        )
    return LimitedSession(session, runtime.RunOptions, limit) if limit else session


def look_for_data_beside(model: Path, options: Any) -> None:
    setting = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(setting, str(model.absolute().parent))


@contextlib.contextmanager
def _loading(model: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = last_line(error).replace(str(model), "the upload")
        raise InputError(
            "no_reference",
            f"ONNX Runtime cannot load the model, so the result could not be checked: {cause} "
            "If the model is sound, send sample inputs with their expected outputs.",
        ) from error


def _most_finite(
    session: Any,
    guesses: Iterable[dict[str, Array]],
    are_samples: bool = False,
    most_errors: int | None = None,
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The first inputs whose outputs are all finite or, failing that, most nearly so."""
    names = [output.name for output in session.get_outputs()]
    best, best_share, problems, errors = None, 0.0, [], 0
    for inputs in guesses:
        try:
            outputs = session.run(names, inputs)
        except EndlessLoopError:
            raise
        except Exception as error:
            problems.append(last_line(error))
            if (errors := errors + 1) == most_errors:
                break
            continue
        share = min(np.isfinite(output).mean() if output.size else 1.0 for output in outputs)
        if share > best_share or are_samples:
            best, best_share = (inputs, dict(zip(names, outputs, strict=True))), share
        if share == 1:
            break
        problems.append("An output holds no finite number.")
    if best is not None:
        return best
    if are_samples:
        message = f"ONNX Runtime cannot run the model on the sample inputs: {problems[0]}"
        raise InputError("invalid_samples", message)
    raise InputError(
        "samples_required",
        f"The model accepts none of the inputs that Tunery made up to check it: {problems[0]} "
        "Check the shapes, or send sample inputs (--sample-inputs).",
    )
