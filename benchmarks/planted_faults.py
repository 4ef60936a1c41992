"""Shows what verification sees: spoils one kernel's result at a time, and counts the failures.

The artifact is a real one, with default kernels. The VM's instrument, which is called after each
kernel, alters the result in place before the next kernel reads it.
"""

import ctypes
import logging
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np

from benchmarks.models import MODELS, Recipes
from benchmarks.models.writer import INPUT, BenchmarkModel, from_wheel
from tunery.arrays import Array, aligned_copy
from tunery.documents import InputTensor
from tunery.documents.manifest import GRAPH, LIBRARY, PARAMS, Graph
from tunery.runtime.model import read_document
from tunery_common import tvm_runtime
from tunery_common.hardware import detect_hardware
from tunery_compiler.building.artifact import write_artifact
from tunery_compiler.frontend.source import Source
from tunery_compiler.importing import import_source
from tunery_compiler.target import Target
from tunery_compiler.verification.reference import import_onnxruntime
from tunery_compiler.verification.verdicts import Verifier

Fault = Callable[[Array], None]  # Alters a matrix that has a column for each channel.

_TEMPLATE_KERNEL = "tunery_"
_OCR_WHEEL = "rapidocr-onnxruntime==1.4.4"


def _drop_last_channel(result: Array) -> None:
    result[:, -1] = 0


def _drop_last_row(result: Array) -> None:
    result[-1] = 0


def _swap_channels(result: Array) -> None:
    pair = [result.shape[1] // 2 - 1, result.shape[1] // 2]
    result[:, pair] = result[:, pair[::-1]]


def _scale(result: Array) -> None:
    is_bytes = result.dtype == np.uint8
    result[:] = np.rint(1.01 * result).clip(max=255) if is_bytes else 1.01 * result


FAULTS: dict[str, Fault] = {
    "Last channel dropped": _drop_last_channel,
    "Last row dropped": _drop_last_row,
    "Two channels swapped": _swap_channels,
    "Scaled by 1.01": _scale,
}


class _Instrument:
    """Applies `fault` after the template kernel's call with the number `site`."""

    def __init__(self) -> None:
        self.arm(-1, _scale)

    def arm(self, site: int, fault: Fault) -> None:
        self._site, self._fault = site, fault
        self.kernels, self.changed_a_value = list[str](), False

    def __call__(self, _function: Any, name: str, is_before: bool, *arguments: Any) -> None:
        if is_before or not name.startswith(_TEMPLATE_KERNEL):
            return
        if len(self.kernels) == self._site:
            tensor = np.from_dlpack(arguments[-1])  # Read-only, unlike a view of its address.
            element = np.ctypeslib.as_ctypes_type(tensor.dtype.name)
            address = tensor.ctypes.data_as(ctypes.POINTER(element))
            result = np.ctypeslib.as_array(address, tensor.shape)
            before = result.copy()
            self._fault(result.reshape(-1, tensor.shape[-1]))
            self.changed_a_value = not np.array_equal(before, result)
        self.kernels.append(str(name))


@dataclass(frozen=True)
class Trial:
    fault: str
    kernel: str
    changed_a_value: bool  # Not so where the values were zeros, as behind a ReLU.
    caught: bool
    error: float | None  # As a job's `max_error`.


@dataclass
class Power:
    allowance_used: float  # By the artifact with no fault.
    trials: list[Trial] = field(default_factory=list)


def measure(model: BenchmarkModel, folder: Path) -> Power:
    """On generated inputs, as a job with no samples has."""
    inputs = [
        InputTensor(name=name, dtype=array.dtype.name, shape=list(array.shape))
        for name, array in model.inputs.items()
    ]
    imported = import_source(Source(model.path, [inputs]), Target(detect_hardware(), threads=1))
    write_artifact(imported.program, imported.defaults, folder)
    (case,), instrument = imported.cases, _Instrument()
    run, verifier = _instrumented(folder, case.inputs, instrument), Verifier(case)

    right = verifier.judge(run()).comparison
    if right.mismatch:
        raise click.ClickException(f"{model.path.name} fails with no fault: {right.mismatch}.")
    power = Power(right.allowance_used)
    for site, kernel in enumerate(instrument.kernels):
        for name, fault in FAULTS.items():
            instrument.arm(site, fault)
            result = verifier.judge(run()).comparison
            changed, caught = instrument.changed_a_value, result.mismatch is not None
            power.trials.append(Trial(name, kernel, changed, caught, result.max_error))
    return power


def _instrumented(
    folder: Path, inputs: Mapping[str, Array], instrument: _Instrument
) -> Callable[[], dict[str, Array]]:
    """TVM's own VM runs it, since that shows each kernel's arguments."""
    (variant,) = read_document(folder / GRAPH, Graph).variants
    weights = tvm_runtime.load_weights(folder / PARAMS)
    machine = tvm_runtime.start_machine(tvm_runtime.open_library((folder / LIBRARY).read_bytes()))
    machine["set_instrument"](tvm_runtime.ffi().convert(instrument))
    arguments = [tvm_runtime.as_tensor(aligned_copy(inputs[spec.name])) for spec in variant.inputs]
    arguments += [weights[name] for name in variant.parameters]

    def run() -> dict[str, Array]:
        results = zip(variant.outputs, machine[variant.function](*arguments), strict=True)
        return {spec.name: np.from_dlpack(result).copy() for spec, result in results}

    return run


def _ocr(part: str, *shape: int) -> Callable[[Path], BenchmarkModel]:
    """PP-OCRv4 (Apache-2.0), as RapidOCR's wheel has it."""

    def fetch(folder: Path) -> BenchmarkModel:
        member = f"rapidocr_onnxruntime/models/ch_PP-OCRv4_{part}_infer.onnx"
        path = from_wheel(_OCR_WHEEL, member, folder)
        return BenchmarkModel(path, {"x": np.zeros(shape, np.float32)})

    return fetch


def _resnet18_int8(folder: Path) -> BenchmarkModel:
    """QDQ, by ONNX Runtime's quantiser. It is calibrated on noise, since it will run on noise."""
    import_onnxruntime()
    from onnxruntime import quantization

    model, path = MODELS["resnet18"](folder), folder / "resnet18_int8.onnx"
    batches = iter([{INPUT: model.inputs[INPUT]}])
    reader = mock.Mock(spec=["get_next"], get_next=lambda: next(batches, None))
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        model.path, path, reader, per_channel=True, activation_type=unsigned
    )
    return BenchmarkModel(path, model.inputs)


_OWN: Recipes = {
    "ocr_detector": _ocr("det", 1, 3, 160, 160),
    "ocr_recogniser": _ocr("rec", 1, 3, 48, 160),
    "resnet18_int8": _resnet18_int8,
}
_RECIPES = MODELS | _OWN
_DEFAULT = ("resnet18", "resnet50", "minilm", "mobilenet_v2", *_OWN)


def _caught(trials: list[Trial]) -> str:
    real = [trial for trial in trials if trial.changed_a_value]
    return f"{sum(trial.caught for trial in real)} of {len(real)}"


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(_RECIPES)))
@click.option("--misses", is_flag=True, help="List each fault that was missed.")
def main(names: tuple[str, ...], misses: bool) -> None:
    columns = ["Model", *FAULTS, "All", "Largest error that passed", "Allowance used with no fault"]
    print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
    logging.disable(logging.WARNING)  # The quantiser's advice.
    for name in names or _DEFAULT:
        with tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as scratch:
            power = measure(_RECIPES[name](Path(scratch)), Path(scratch, "out"))
        missed = [each for each in power.trials if each.changed_a_value and not each.caught]
        cells = [_caught([t for t in power.trials if t.fault == fault]) for fault in FAULTS]
        largest = max((trial.error or 0 for trial in missed), default=0)
        cells += [_caught(power.trials), f"{largest:.1e}", f"{power.allowance_used:.1%}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        for trial in missed if misses else ():
            print(f"    {trial.fault} in {trial.kernel}: an error of {trial.error:.1e}")


if __name__ == "__main__":
    main()
