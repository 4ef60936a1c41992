"""Settles every input's type and sizes, from the model, the request and the samples."""

from collections.abc import Iterable, Mapping, Sequence

from tunery.documents import (
    Calibration,
    InputTensor,
    JobRequest,
    Model,
    OpenSize,
    Samples,
    SizeRange,
    TensorSpec,
)
from tunery.documents.tensors import STRING
from tunery.errors import InputError, ShapeRequiredError, quoted, some
from tunery_common.field_errors import FieldError, blaming
from tunery_formats.mxnet.params import DTYPES
from tunery_formats.size_names import Axis, named_sizes
from tunery_formats.typical_sizes import typical_sizes

_Wanted = Mapping[str, Sequence[SizeRange]]
_Sampled = Mapping[str, Sequence[int]]


def resolve_shape_sets(
    model: Model,
    request: JobRequest,
    samples: Samples | None,
    calibration: Calibration | None = None,
) -> list[list[InputTensor]]:
    """The distinct sets, in the request's order. Samples must fit one of them."""
    sets = request.shapes if isinstance(request.shapes, list) else [request.shapes or {}]
    wanted = [{n: list(map(SizeRange.of, shape)) for n, shape in each.items()} for each in sets]
    wanted, dtypes = wanted or [{}], request.dtypes or {}
    sampled = {array.name: array.shape for array in samples.inputs} if samples else {}
    if all(_misfits(sampled, shapes) for shapes in wanted):
        name = _misfits(sampled, wanted[0])[0]
        raise FieldError(
            "invalid_samples",
            f"Sample {name!r} has shape {sampled[name]}, but the job asks for "
            f"{_listed(wanted[0][name])}. Make them agree, or leave the shape out.",
            "shapes",
            name,
        )
    named = {*sampled, *(name for shapes in wanted for name in shapes)}
    optional = [spec for spec in model.optional_inputs or () if spec.name in named]
    model = model.model_copy(update={"inputs": [*model.inputs, *optional]})
    _check_names(model, [*(name for shapes in wanted for name in shapes), *dtypes])
    if model.format == "mxnet":
        model = _with_types(model, dtypes, samples, calibration)
    if samples is not None:
        _check_samples(model, samples)
    _check_types(model, dtypes)
    resolved = [_resolve(model.inputs, shapes, sampled, request.open) for shapes in wanted]
    for spec in (spec for inputs in resolved for spec in inputs[len(inputs) - len(optional) :]):
        spec.optional = True
    return [inputs for n, inputs in enumerate(resolved) if inputs not in resolved[:n]]


def _misfits(sampled: _Sampled, wanted: _Wanted) -> list[str]:
    def fits(sample: Sequence[int], shape: Sequence[SizeRange]) -> bool:
        return len(sample) == len(shape) and all(map(SizeRange.__contains__, shape, sample))

    return [n for n, shape in wanted.items() if n in sampled and not fits(sampled[n], shape)]


def _resolve(
    specs: Sequence[TensorSpec], wanted: _Wanted, sampled: _Sampled, stays_open: bool
) -> list[InputTensor]:
    shapes = _declared_shapes(specs, wanted, sampled)
    axes = [
        Axis(spec.name, spec.dtype, shapes[spec.name], index)
        for spec in specs
        for index, size in enumerate(shapes[spec.name])
        if not isinstance(size, int)
    ]
    asked = {axis: wanted[axis.input][axis.index] for axis in axes if axis.input in wanted}
    # Where the model has no ranks, another set's samples may have others.
    shown = {
        a: sampled[a.input][a.index] for a in axes if len(sampled.get(a.input, ())) == len(a.shape)
    }
    sizes = named_sizes(axes, asked, shown)
    is_sampled_set = not _misfits(sampled, wanted)

    def range_of(group: Sequence[Axis]) -> SizeRange:
        if given := [asked[axis] for axis in group if axis in asked]:
            return next((each for each in given if each != SizeRange()), SizeRange())
        if stays_open or not sampled:
            return SizeRange()
        # Even a careless name is a better guide than the samples of another set.
        name, size = group[0].declared_name, shown[group[0]]
        namesakes = {asked[axis] for axis in asked if name and axis.declared_name == name}
        return (
            namesakes.pop() if len(namesakes) == 1 and not is_sampled_set else SizeRange(size, size)
        )

    ranges = {name: range_of(group) for name, group in sizes.items()}
    typical = typical_sizes(sizes, ranges, shown)
    settled = {spec.name: list[object](shapes[spec.name]) for spec in specs}
    for name, allowed in ranges.items():
        size = OpenSize(name=name, typical=typical[name], min=allowed.min, max=allowed.max)
        for axis in sizes[name]:
            settled[axis.input][axis.index] = allowed.min if allowed.is_fixed else size
    return [InputTensor.model_validate(dict(spec, shape=settled[spec.name])) for spec in specs]


def _declared_shapes(
    specs: Sequence[TensorSpec], wanted: _Wanted, sampled: _Sampled
) -> dict[str, tuple[int | str | None, ...]]:
    """Where the model has no rank, the request or the samples give it."""
    ranks = {name: len(shape) for name, shape in (*sampled.items(), *wanted.items())}
    if unknown := [spec for spec in specs if spec.shape is None and spec.name not in ranks]:
        cause = f"The model does not say what shape {some([s.name for s in unknown])} must have."
        raise ShapeRequiredError(cause, unknown[0].name, unknown[0].example_shape)
    for spec in specs:
        if spec.name in wanted:
            with blaming("shapes", spec.name):
                check_shape(spec, wanted[spec.name])
        if spec.name in sampled:
            with blaming("samples", "inputs"):
                check_shape(spec, [SizeRange(size, size) for size in sampled[spec.name]])
    return {s.name: (None,) * ranks[s.name] if s.shape is None else tuple(s.shape) for s in specs}


def check_shape(spec: TensorSpec, shape: Sequence[SizeRange]) -> None:
    if spec.shape is not None and (
        len(shape) != len(spec.shape)
        or any(
            isinstance(declared, int) and size != SizeRange(declared, declared)
            for declared, size in zip(spec.shape, shape, strict=True)
        )
    ):
        raise InputError(
            "invalid_shape",
            f"Shape {_listed(shape)} does not fit input {spec.name!r}, which is {spec.describe()}. "
            "Only open dimensions can be chosen.",
        )


def _listed(shape: Sequence[SizeRange]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _check_types(model: Model, dtypes: Mapping[str, str]) -> None:
    for spec in model.inputs:
        if dtypes.get(spec.name, spec.dtype) != spec.dtype:
            raise InputError(
                "invalid_dtype",
                f"Input {spec.name!r} is {spec.dtype} in the model, not {dtypes[spec.name]!r}. "
                "Leave the type out, or export the model with that type.",
            )


def check_sample_type(name: str, dtype: str, expected: str) -> None:
    if dtype != expected and not (expected == STRING and dtype.startswith("str")):
        raise InputError(
            "invalid_samples",
            f"Sample {name!r} is {dtype}, but the model's is {expected}. Convert it before saving.",
        )


def _with_types(
    model: Model,
    dtypes: Mapping[str, str],
    samples: Samples | None,
    calibration: Calibration | None,
) -> Model:
    """MXNet's files have none, so the request, the samples and the calibration data choose."""
    # Data in float64 is an oversight more often than not, and would leave nothing to narrow.
    integers = {
        spec.name: spec.dtype
        for spec in (calibration.inputs if calibration else [])
        if spec.dtype in DTYPES and not spec.dtype.startswith("float")
    }
    sampled = [*samples.inputs, *(samples.outputs or [])] if samples else []
    chosen = integers | {array.name: array.dtype for array in sampled} | dict(dtypes)

    def typed(spec: TensorSpec) -> TensorSpec:
        dtype = chosen.get(spec.name, spec.dtype)
        if dtype not in DTYPES:
            role = "inputs" if spec in model.inputs else "outputs"
            path = ("dtypes", spec.name) if spec.name in dtypes else ("samples", role)
            message = f"{spec.name!r} cannot be {dtype!r}. MXNet has {', '.join(DTYPES)}."
            raise FieldError("invalid_dtype", message, *path)
        return spec.model_copy(update={"dtype": dtype})

    inputs, outputs = (list(map(typed, specs)) for specs in (model.inputs, model.outputs))
    return model.model_copy(update={"inputs": inputs, "outputs": outputs})


def _check_names(model: Model, names: Iterable[str]) -> None:
    inputs = [spec.name for spec in model.inputs]
    if unknown := [name for name in names if name not in inputs]:
        raise InputError(
            "unknown_input",
            f"The model has no input {quoted(unknown)}. Its inputs are {some(inputs, 12)}."
            + _optional_inputs(model),
        )


def _optional_inputs(model: Model) -> str:
    names = [spec.name for spec in model.optional_inputs or () if spec not in model.inputs]
    return f" A shape or a sample can also make an input of {some(names)}." if names else ""


def _check_samples(model: Model, samples: Samples) -> None:
    for role, specs, arrays in (
        ("inputs", model.inputs, samples.inputs),
        ("outputs", model.outputs, samples.outputs),
    ):
        if arrays is None:
            continue
        dtypes = {spec.name: spec.dtype for spec in specs}
        optional = model.optional_inputs if role == "inputs" else None
        spare = {spec.name for spec in optional or ()}
        with blaming("samples", role):
            _check_sample_names(role, [array.name for array in arrays], list(dtypes), spare)
            for array in arrays:
                check_sample_type(array.name, array.dtype, dtypes[array.name])


def _check_sample_names(role: str, given: list[str], known: list[str], optional: set[str]) -> None:
    """It names only those that are wrong, since a decoder has dozens."""
    missing = [name for name in known if name not in given and name not in optional]
    extra = [name for name in given if name not in known]
    faults = [f"lack {some(missing)}"] * bool(missing)
    faults += [f"have {some(extra)}, which the model does not"] * bool(extra)
    if faults:
        raise InputError(
            "invalid_samples",
            f"The sample {role} {', and '.join(faults)}. "
            f"Save one array under the name of each of the model's {role}.",
        )
