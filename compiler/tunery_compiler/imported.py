"""A model that is ready to be tuned and built."""

import gc
from dataclasses import dataclass

from tunery.records import Entry
from tunery.types import FixedTensor
from tunery_compiler.building.program import ModelProgram, lower_graph
from tunery_compiler.building.relax_import import check_operators
from tunery_compiler.graph import optimise
from tunery_compiler.graph.loading import load_graph
from tunery_compiler.source import Source, as_onnx
from tunery_compiler.target import Target
from tunery_compiler.tuning.history import Evidence, RecordStore
from tunery_compiler.tuning.tasks import Task, plan_subject, tasks_of
from tunery_compiler.verification.reference import SAMPLE_OUTPUTS, Case, reference_case
from tunery_formats.shapes import check_sample_type


@dataclass(frozen=True, repr=False)
class ImportedModel:
    inputs: list[FixedTensor]
    program: ModelProgram
    tasks: list[Task]
    plan_subject: Entry
    case: Case

    def evidence(self, store: RecordStore) -> Evidence:
        return Evidence(self.tasks, self.plan_subject, store)


def import_source(source: Source, target: Target) -> ImportedModel:
    """All that can refuse the model, so that it comes before the budget is spent."""
    with as_onnx(source) as converted:
        return _import_onnx(converted, target)


def _import_onnx(source: Source, target: Target) -> ImportedModel:
    model = load_graph(source)
    check_operators(model.graph)
    case = reference_case(source, model.graph)
    optimise(model)
    tasks = tasks_of(model.graph, target)
    subject = plan_subject(model.graph, tasks, target)
    imported = ImportedModel(source.inputs, lower_graph(model, target), tasks, subject, case)
    _check_sample_types(case, imported.program)
    del model
    gc.collect()  # The graph holds a copy of the weights, and has cycles.
    return imported


def _check_sample_types(case: Case, program: ModelProgram) -> None:
    """MXNet's files do not say the outputs' types, so that submitting could not check them."""
    for output in program.outputs if case.reference == SAMPLE_OUTPUTS else ():
        check_sample_type(output.name, case.expected[output.name].dtype.name, output.dtype)
