"""Runs the compiler in the test's own process."""

import json
import re

import onnx

import tunery
from tests.graphs import assert_matches_onnxruntime
from tunery.documents import InputTensor, OpenSize, TuningOptions
from tunery_common.cores import Cores
from tunery_common.hardware import detect_hardware
from tunery_common.settings import lock_dir
from tunery_compiler.building.artifact import write_artifact
from tunery_compiler.building.program import ProgramWriter
from tunery_compiler.frontend.loading import load_graph
from tunery_compiler.frontend.source import Source
from tunery_compiler.frontend.support import check_operators
from tunery_compiler.graph.passes import optimise
from tunery_compiler.packing.pack import PackOptions
from tunery_compiler.pipeline import compile_model
from tunery_compiler.target import Target
from tunery_compiler.tuning.job import TuningJob
from tunery_compiler.tuning.records.local_stores import MemoryStore
from tunery_compiler.tuning.tasks import structure_of, tasks_of

HOST = Target(detect_hardware(), threads=1)


class Notebook(MemoryStore):
    """A record store in memory, and a listener."""

    def __init__(self, entries=()):
        super().__init__(entries)
        self.stages, self.searched, self.summary, self.verdict = [], [], None, None

    def stage(self, name):
        self.stages.append(name)

    def search(self, progress):
        self.searched.append(progress)

    def tuning(self, summary):
        self.summary = summary

    def verification(self, result):
        self.verdict = result


def source_of(path, inputs, **samples):
    specs = [InputTensor(name=n, dtype=a.dtype.name, shape=a.shape) for n, a in inputs.items()]
    return Source(path, [specs], **samples)


def open_source(path, inputs):
    """What the file names stays open, and `inputs` have the typical sizes."""

    def spec(declared):
        array, axes = inputs[declared.name], declared.type.tensor_type.shape.dim
        shape = [
            OpenSize(name=axis.dim_param, typical=size) if axis.dim_param else size
            for axis, size in zip(axes, array.shape, strict=True)
        ]
        return InputTensor(name=declared.name, dtype=array.dtype.name, shape=shape)

    return Source(path, [list(map(spec, onnx.load(path).graph.input))])


def build(path, inputs, folder, notebook=None, threads=1, trials=0, target=None, **samples):
    source, target = source_of(path, inputs, **samples), target or Target(HOST.hardware, threads)
    return _compile(source, folder, notebook or Notebook(), target, trials)


def packed(source, folder, notebook, target=HOST, runtime=None, trials=0, memory_cap=2**60):
    """As a job does it: with the race, the report, and a bundle if there is a runtime."""
    return _compile(
        source, folder, notebook, target, trials, PackOptions("m.onnx", runtime, memory_cap)
    )


def _compile(source, folder, notebook, target, trials, packing=None):
    compile_model(
        source,
        target,
        folder,
        store=notebook,
        job=TuningJob(TuningOptions(trials=trials), Cores(lock_dir())),
        listener=notebook,
        packing=packing,
    )
    return folder


def unverified(path, inputs, folder, threads=1, target=None):
    return unverified_source(source_of(path, inputs), folder, threads, target)


def unverified_source(source, folder, threads=1, target=None):
    """An artifact of default kernels that has never been run."""
    target = target or Target(HOST.hardware, threads)
    writer, model = ProgramWriter(target), load_graph(source, measures=not target.is_gpu)
    check_operators(model.graph)
    optimise(model.graph, target)
    writer.add(model)
    tasks = tasks_of(structure_of(model.graph), target)
    write_artifact(writer.finish(), {task.workload: task.default for task in tasks}, folder)
    return folder


def check_graph(graph, outputs, folder, **options):
    """Compile, and compare on other values than the compiler's own. Returns the kernel calls."""
    path = graph.save(folder / "model.onnx", *outputs)
    artifact = build(path, graph.values, folder / "out", **options)
    assert_matches_onnxruntime(tunery.load(artifact).run(graph.values), path, graph.values)
    return calls_of(artifact)


def calls_of(artifact):
    return json.loads((artifact / "graph.json").read_text())["variants"][0]["calls"]


def covered(calls):
    return [[name.rstrip("0123456789") for name in call["nodes"]] for call in calls]


def templates(calls):
    return [call["kernel"].startswith("tunery_") for call in calls]


def operators(calls):
    """The operator of each call's workload, or None for a default kernel."""
    matches = (re.fullmatch(r"tunery_(\w+)_\d+", call["kernel"]) for call in calls)
    return [match and match[1] for match in matches]
