"""Runs whole artifacts on a device."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tunery.arrays import Array
from tunery.documents.manifest import GRAPH, LIBRARY, PARAMS, Graph, Variant
from tunery.errors import InputError, last_line
from tunery_common import tvm_runtime
from tunery_common.shape_sets import ShapeSets
from tunery_compiler.measuring.devices.session import DeviceSession
from tunery_compiler.measuring.execution import Execution, Inputs, LoadedModel, Runnable, execute
from tunery_compiler.measuring.timing import Rounds, by_turns

_RAISED_THERE = "Error caught from RPC call"


class _RemoteModel:
    def __init__(self, session: DeviceSession, folder: Path) -> None:
        self._session = session
        with session.working_here():
            self._variants = Graph.model_validate_json((folder / GRAPH).read_bytes()).variants
            weights = tvm_runtime.load_weights(folder / PARAMS)
        library = session.load((folder / LIBRARY).read_bytes())
        self._machine = session.call(
            tvm_runtime.start_machine, library, session.target.hardware.gpu
        )
        self._weights = {name: session.send(tensor) for name, tensor in weights.items()}

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        session, machine, variant = self._session, self._machine, self._given(inputs)
        try:
            session.call(machine["invoke_stateful"], variant.function)
        except Exception as error:
            # An error's kind does not cross the network, so a refusal is what else the VM raises.
            if _RAISED_THERE in str(error) and not tvm_runtime.is_out_of_memory(error):
                raise InputError("invalid_inputs", last_line(error)) from error
            raise
        return {
            spec.name: session.fetch(session.call(machine["get_output"], variant.function, number))
            for number, spec in enumerate(variant.outputs)
        }

    def timer(self, inputs: Mapping[str, Array]) -> Callable[[], float]:
        timer = self._session.timer(self._machine, "invoke_stateful")
        return functools.partial(timer, self._given(inputs).function)

    def _given(self, inputs: Mapping[str, Array]) -> Variant:
        """The function for these shapes, which now holds the inputs."""
        session, choices = self._session, ShapeSets([each.inputs for each in self._variants])
        variant = self._variants[choices.position_for(inputs)]
        tensors = [session.send(inputs[spec.name]) for spec in variant.inputs]
        tensors += [self._weights[name] for name in variant.parameters]
        session.call(self._machine["set_input"], variant.function, *tensors)
        return variant


class DeviceModels:
    def __init__(self, session: DeviceSession) -> None:
        self._session = session

    def execute(self, folder: Path, inputs: Inputs) -> Execution:
        return execute(self._open(folder), inputs)

    def seconds(self, folders: Sequence[Path], inputs: Inputs, rounds: Rounds) -> list[list[float]]:
        """For each artifact and round, the time of a run with each set of shapes."""

        def timer(folder: Path) -> Callable[[], float]:
            model = self._open(folder)
            timers = [model.timer(each) for each in inputs]
            return lambda: sum(each() for each in timers)

        return by_turns(list(map(timer, folders)), rounds)

    def _open(self, folder: Path) -> Runnable:
        return (
            LoadedModel(folder) if self._session.is_local else _RemoteModel(self._session, folder)
        )
