"""Takes a model from its files to its tasks."""

import gc
from collections.abc import Sequence

from tunery.documents.manifest import Variant
from tunery_compiler.building.program import ProgramWriter
from tunery_compiler.frontend.loading import load_graph
from tunery_compiler.frontend.source import Source, each_shape_set
from tunery_compiler.frontend.support import check_operators
from tunery_compiler.graph.passes import optimise
from tunery_compiler.target import Target
from tunery_compiler.tuning.model import ImportedModel
from tunery_compiler.tuning.tasks import Structure, plan_subject, structure_of, tasks_of
from tunery_compiler.verification.reference import SAMPLE_OUTPUTS, Case, reference_case
from tunery_formats.shapes import check_sample_type


def import_source(source: Source, target: Target, known: Sequence[Case] = ()) -> ImportedModel:
    """All that can refuse the model, so that it comes before the budget is spent."""
    writer, cases, structure = ProgramWriter(target), list[Case](), Structure()
    for single in each_shape_set(source):
        model = load_graph(single, measures=not target.is_gpu)
        check_operators(model.graph)
        cases.append(known[len(cases)] if known else reference_case(single, model.graph))
        optimise(model.graph, target.precision)
        structure += structure_of(model.graph)
        _check_sample_types(cases[-1], writer.add(model))
        del model
        gc.collect()  # The graph holds a copy of the weights, and has cycles.
    tasks = tasks_of(structure, target)
    subject = plan_subject(structure, tasks, target)
    return ImportedModel(writer.finish(), tasks, subject, cases, source)


def _check_sample_types(case: Case, variant: Variant) -> None:
    """MXNet's files do not say the outputs' types, so that submitting could not check them."""
    for output in variant.outputs if case.reference == SAMPLE_OUTPUTS else ():
        check_sample_type(output.name, case.expected[output.name].dtype.name, output.dtype)
