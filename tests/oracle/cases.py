"""A model with values for its inputs, and what MXNet makes of them.

The modules of this folder run beside MXNet, in the environment of `scripts/mxnet_cases.py`.
"""

import contextlib
import sys
import zlib
from pathlib import Path

import mxnet as mx
import numpy as np


@contextlib.contextmanager
def writing(name):
    """A case in the folder that the command line names."""
    print(name, flush=True)
    with mx.name.NameManager():
        yield Case(Path(sys.argv[1], name))


class Case:
    def __init__(self, folder):
        folder.mkdir(parents=True)
        self.folder, self.prefix = folder, str(folder / "model")
        self.random = np.random.RandomState(zlib.crc32(folder.name.encode()))
        self.inputs = {}

    def given(self, values, dtype="float32", name=None):
        name = name or f"x{len(self.inputs)}"
        self.inputs[name] = np.asarray(values, dtype)
        return mx.sym.Variable(name)

    def normal(self, *shape, name=None):
        return self.given(self.random.standard_normal(shape), name=name)

    def uniform(self, low, high, *shape):
        return self.given(self.random.uniform(low, high, shape))

    def whole(self, low, high, *shape, dtype="float32", name=None):
        return self.given(self.random.randint(low, high, shape), dtype, name)

    def image(self, size, batch=1):
        """A repeated patch, which packs well."""
        patch = self.random.randint(-4, 5, (batch, 3, 23, 19)) / 2
        return self.given(np.tile(patch, (size // 19 + 1,) * 2)[..., :size, :size], name="data")

    def save(self, symbol):
        """As a Module checkpoint, with weights drawn for the variables that are no inputs."""
        executor = self._bind(symbol)
        weights, statistics = (
            {
                name: self._draw(name, array)
                for name, array in arrays.items()
                if name not in self.inputs and not name.endswith("_label")
            }
            for arrays in (executor.arg_dict, executor.aux_dict)
        )
        mx.model.save_checkpoint(self.prefix, 0, symbol, weights, statistics)
        self.record()

    def export(self, network, damped=()):
        """As Gluon does it. The inputs are `data`, or `data0`, `data1` and so on.

        Parameters with one of the `damped` words in their names are drawn much smaller.
        """
        network.initialize(force_reinit=True)
        network.hybridize()
        network(*(mx.nd.array(array, dtype=array.dtype) for array in self.inputs.values()))
        for name, parameter in network.collect_params().items():
            if not isinstance(parameter, mx.gluon.Constant):
                scale = 0.02 if any(word in name for word in damped) else 1
                parameter.set_data(self._draw(name, parameter.data()) * scale)
        network.export(self.prefix)
        self.record()

    def record(self):
        """Run the model from its files, as one who has only those would."""
        symbol, weights, statistics = mx.model.load_checkpoint(self.prefix, 0)
        executor = self._bind(symbol, weights)
        for name, array in (weights | statistics).items():
            array.copyto((executor.arg_dict | executor.aux_dict)[name])
        used = {name: array for name, array in self.inputs.items() if name in executor.arg_dict}
        for name, array in used.items():
            executor.arg_dict[name][:] = array
        outputs = (array.asnumpy() for array in executor.forward(is_train=False))
        np.savez(self.folder / "inputs.npz", **used)
        np.savez(
            self.folder / "expected.npz", **dict(zip(symbol.list_outputs(), outputs, strict=True))
        )

    def _draw(self, name, like):
        """Weights that keep a signal's size. They have few distinct values, and so pack well."""
        steps = self.random.randint(-3, 4, like.shape) / 2
        if name.endswith(("gamma", "_var")):
            values = 1 + steps / 4
        elif name.endswith("parameters"):  # All of an RNN's.
            values = steps * 0.4
        else:
            values = steps * (np.sqrt(2 / np.prod(like.shape[1:])) if like.shape[1:] else 0.1)
        return mx.nd.array(values, dtype=like.dtype)

    def _bind(self, symbol, weights=None):
        known = self.inputs | (weights or {})
        arrays = {name: known[name] for name in symbol.list_arguments() if name in known}
        shapes = {name: array.shape for name, array in arrays.items()}
        types = {name: array.dtype for name, array in arrays.items()}
        return symbol.simple_bind(mx.cpu(), "null", types, **shapes)
