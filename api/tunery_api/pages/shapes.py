"""The fields of a job's form for its inputs. They are numbered, since a name may hold anything."""

import re
from collections.abc import Sequence
from functools import partial

from tunery.documents import InputTensor, Model, SizeRange, TensorSpec
from tunery.documents.jobs import MOST_SHAPE_SETS
from tunery_api.pages.forms import Form
from tunery_common import quantities
from tunery_formats.shapes import check_shape
from tunery_storage.job_rows import JobRow

SHAPE, DTYPE = "shape", "dtype"


def numbered_inputs(model: Model) -> list[TensorSpec]:
    return [*model.inputs, *(model.optional_inputs or ())]


def field_names(model: Model, prefix: str) -> dict[str, str]:
    """By input."""
    return {spec.name: f"{prefix}{n}" for n, spec in enumerate(numbered_inputs(model))}


def read_shapes(model: Model, form: Form, has_samples: bool) -> list[dict[str, list[int | str]]]:
    fields, given = field_names(model, SHAPE), dict[str, list[str]]()
    for spec in numbered_inputs(model):
        if texts := form.read(fields[spec.name], partial(_checked_shapes, spec)):
            given[spec.name] = texts
        elif spec.shape is None and spec in model.inputs and not has_samples:
            message = "The model does not say what shape this has. Give one, or add sample inputs."
            form.refuse(fields[spec.name], message)
    most = max(map(len, given.values()), default=1)
    for name in [name for name, texts in given.items() if len(texts) not in (1, most)]:
        message = f"This has {len(given.pop(name))} shapes, and another input has {most}."
        form.refuse(fields[name], f"{message} Give one for each set, or one for all of them.")
    return quantities.shape_sets(given)


def read_dtypes(model: Model, form: Form) -> dict[str, str]:
    texts = {name: form.text(field) for name, field in field_names(model, DTYPE).items()}
    return {name: text for name, text in texts.items() if text}


def input_values(model: Model, job: JobRow) -> dict[str, str]:
    """The fields as they would have been filled in for the job."""
    asked, dtypes, values = job.request.shapes or {}, job.request.dtypes or {}, {}
    sets = asked if isinstance(asked, list) else [asked]
    for name, field in field_names(model, SHAPE).items():
        if any(name in each for each in sets):
            texts = [
                _written([SizeRange.of(size) for size in each[name]])
                if name in each
                else _as_resolved(name, job.shape_sets[min(n, len(job.more_inputs))])
                for n, each in enumerate(sets)
            ]
            values[field] = "; ".join(texts if len(set(texts)) > 1 else texts[:1])
    typed = field_names(model, DTYPE) if model.format == "mxnet" else {}
    return values | {field: dtypes[name] for name, field in typed.items() if name in dtypes}


def _checked_shapes(spec: TensorSpec, text: str) -> list[str]:
    texts = list(filter(str.strip, re.split("[;\uff1b]", text))) or [text]
    if len(texts) > MOST_SHAPE_SETS:
        raise ValueError(f"A job takes up to {MOST_SHAPE_SETS} shapes, and these are {len(texts)}")
    for shapes in quantities.shape_sets({spec.name: texts}):
        check_shape(spec, list(map(SizeRange.of, shapes[spec.name])))
    return texts


def _as_resolved(name: str, inputs: Sequence[InputTensor]) -> str:
    """A request can leave an input out of just some sets, which the form cannot."""
    sizes = (size for spec in inputs if spec.name == name for size in spec.shape)
    return _written(
        [SizeRange(s, s) if isinstance(s, int) else SizeRange(s.min, s.max) for s in sizes]
    )


def _written(shape: Sequence[SizeRange]) -> str:
    return ",".join(map(str, shape)) or "[]"
