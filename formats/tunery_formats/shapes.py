"""Fixes every input's shape and type, from the model, the request and the samples."""

from collections.abc import Iterable, Mapping

from tunery.documents import FixedTensor, JobRequest, Model, Samples, TensorSpec
from tunery.errors import InputError, quoted
from tunery_formats.mxnet.params import DTYPES


def resolve_shape_sets(
    model: Model, request: JobRequest, samples: Samples | None
) -> list[list[FixedTensor]]:
    """The distinct sets, in the request's order. Samples must fit one of them."""
    wanted = request.shapes if isinstance(request.shapes, list) else [request.shapes or {}]
    wanted = wanted or [{}]
    sampled = {array.name: array.shape for array in samples.inputs} if samples else {}
    if samples and all(_mismatch(sampled, shapes) for shapes in wanted):
        name, shape = _mismatch(sampled, wanted[0]) or ("", [])
        raise InputError(
            "invalid_samples",
            f"Sample {name!r} has shape {sampled[name]}, but the job asks for {shape}. "
            "Make them agree, or leave the shape out.",
        )
    pinned = [_pin_inputs(model, shapes, request.dtypes or {}, samples) for shapes in wanted]
    return [inputs for n, inputs in enumerate(pinned) if inputs not in pinned[:n]]


def _mismatch(
    sampled: Mapping[str, list[int]], shapes: Mapping[str, list[int]]
) -> tuple[str, list[int]] | None:
    return next((pair for pair in shapes.items() if sampled.get(pair[0], pair[1]) != pair[1]), None)


def _pin_inputs(
    model: Model,
    shapes: Mapping[str, list[int]],
    dtypes: Mapping[str, str],
    samples: Samples | None,
) -> list[FixedTensor]:
    _check_names(model, [*shapes, *dtypes])
    if model.format == "mxnet":
        model = _with_types(model, dtypes, samples)
    sampled = {array.name: array.shape for array in samples.inputs} if samples else {}
    if samples is not None:
        _check_samples(model, samples)
    # Samples of another set of shapes fill only what this one leaves open.
    given = dict(shapes) if _mismatch(sampled, shapes) else {**shapes, **sampled}

    named_dimensions: dict[str, set[int]] = {}
    for spec in model.inputs:
        if dtypes.get(spec.name, spec.dtype) != spec.dtype:
            raise InputError(
                "invalid_dtype",
                f"Input {spec.name!r} is {spec.dtype} in the model, not {dtypes[spec.name]!r}. "
                "Leave the type out, or export the model with that type.",
            )
        if spec.name in given:
            _check_fit(spec, given[spec.name])
            for declared, size in zip(spec.shape or [], given[spec.name], strict=False):
                if isinstance(declared, str):
                    named_dimensions.setdefault(declared, set()).add(size)
    # One input's "batch" settles another's, unless the given shapes disagree about it.
    known = {name: sizes.pop() for name, sizes in named_dimensions.items() if len(sizes) == 1}

    pinned = {
        spec.name: given.get(spec.name, _filled(spec, known, sampled.get(spec.name)))
        for spec in model.inputs
    }
    if unknown := [spec for spec in model.inputs if pinned[spec.name] is None]:
        raise _open_dimensions(unknown)
    return [
        FixedTensor(name=spec.name, dtype=spec.dtype, shape=pinned[spec.name] or [])
        for spec in model.inputs
    ]


def check_sample_type(name: str, dtype: str, expected: str) -> None:
    if dtype != expected:
        raise InputError(
            "invalid_samples",
            f"Sample {name!r} is {dtype}, but the model's is {expected}. Convert it before saving.",
        )


def _with_types(model: Model, dtypes: Mapping[str, str], samples: Samples | None) -> Model:
    """MXNet's files have none, so the request and the samples choose."""
    sampled = [*samples.inputs, *(samples.outputs or [])] if samples else []
    chosen = {array.name: array.dtype for array in sampled} | dict(dtypes)

    def typed(spec: TensorSpec) -> TensorSpec:
        dtype = chosen.get(spec.name, spec.dtype)
        if dtype not in DTYPES:
            raise InputError(
                "invalid_dtype",
                f"{spec.name!r} cannot be {dtype!r}. MXNet has {', '.join(DTYPES)}.",
            )
        return spec.model_copy(update={"dtype": dtype})

    inputs, outputs = (list(map(typed, specs)) for specs in (model.inputs, model.outputs))
    return model.model_copy(update={"inputs": inputs, "outputs": outputs})


def _check_names(model: Model, names: Iterable[str]) -> None:
    inputs = [spec.name for spec in model.inputs]
    if unknown := [name for name in names if name not in inputs]:
        raise InputError(
            "unknown_input",
            f"The model has no input {quoted(unknown)}. Its inputs are {quoted(inputs)}.",
        )


def _check_fit(spec: TensorSpec, shape: list[int]) -> None:
    if spec.shape is not None and (
        len(shape) != len(spec.shape)
        or any(isinstance(d, int) and d != size for d, size in zip(spec.shape, shape, strict=True))
    ):
        raise InputError(
            "invalid_shape",
            f"Shape {shape} does not fit input {spec.name!r}, which is {spec.describe()}. "
            "Only open dimensions can be chosen.",
        )


def _check_samples(model: Model, samples: Samples) -> None:
    for role, specs, arrays in (
        ("inputs", model.inputs, samples.inputs),
        ("outputs", model.outputs, samples.outputs),
    ):
        if arrays is None:
            continue
        dtypes = {spec.name: spec.dtype for spec in specs}
        if {array.name for array in arrays} != dtypes.keys():
            raise InputError(
                "invalid_samples",
                f"The sample {role} are named {quoted(array.name for array in arrays)}, but the "
                f"model's are {quoted(dtypes)}. Save one array under each of the model's names.",
            )
        for array in arrays:
            check_sample_type(array.name, array.dtype, dtypes[array.name])


def _filled(
    spec: TensorSpec, known: Mapping[str, int], sample: list[int] | None
) -> list[int] | None:
    if spec.shape is None:
        return sample
    sizes = [known.get(dim) if isinstance(dim, str) else dim for dim in spec.shape]
    if sample is not None:
        _check_fit(spec, sample)
        return [own if size is None else size for size, own in zip(sizes, sample, strict=True)]
    return None if None in sizes else [size or 0 for size in sizes]


def _open_dimensions(specs: list[TensorSpec]) -> InputError:
    listed = "; ".join(f"{spec.name!r} is {spec.describe()}" for spec in specs)
    example = ",".join(map(str, specs[0].example_shape))
    return InputError(
        "shape_required",
        f"The model leaves dimensions open: {listed}. Give the sizes, as in "
        f'--shape {specs[0].name}={example} ("shapes" in a job), or send sample inputs.',
    )
