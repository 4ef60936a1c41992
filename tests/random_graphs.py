"""Seeded graphs of any operators, ranks and opsets, with control flow and sizes that data decides.

A step may write nonsense. It is kept only if ONNX Runtime computes a modest result from it.
"""

import random

import numpy as np
import onnx
import onnxruntime

from tests.graphs import Graph

_LARGEST, _MOST_ELEMENTS = 100, 6000


class Grower:
    def __init__(self, seed):
        self.draw = random.Random(seed)
        self.g = Graph(opset=self.draw.choice([7, 9, 10, 11, 12, 13, 17, 18, 21, 23]), seed=seed)
        shape = [self.draw.choice([1, 2, 3, 4, 8, 16]) for _ in range(self.draw.randint(2, 4))]
        self.arrays = {self.g.input("x", shape): self.g.values["x"]}

    def grow(self, steps):
        g = self.g
        while len(self.arrays) <= steps:
            saved = [*g.nodes], [*g.inputs], [*g.initializers], dict(g.values)
            x = self.draw.choice(list(self.arrays)[-3:])
            step = self.draw.choice(_STEPS)
            result = step(self, g, x, self.arrays[x].shape)
            if (array := self._evaluate(result)) is None:
                g.nodes, g.inputs, g.initializers, g.values = saved
            else:
                self.arrays[result] = array
        names = list(self.arrays)[1:]
        return list(dict.fromkeys([*names[-2:], *self.draw.sample(names, 2)]))

    def _evaluate(self, result):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        try:
            model = self.g.model(result)
            onnx.shape_inference.infer_shapes(model, strict_mode=True)
            session = onnxruntime.InferenceSession(model.SerializeToString(), options)
            (array,) = session.run(None, self.g.values)
        except Exception:
            return None
        fits = array.dtype == np.float32 and 0 < array.ndim < 6 and 0 < array.size < _MOST_ELEMENTS
        # What is constant is mostly rounding noise, of which ties and cancellations are made.
        return array if fits and np.ptp(array) > 0.1 and np.abs(array).max() < _LARGEST else None

    def axis(self, shape):
        return self.draw.randrange(-len(shape) * (self.g.opset >= 11), len(shape))

    def setting(self, values, dtype="int64"):
        """A constant or, less often, a run-time input."""
        array = np.asarray(values, dtype)
        if self.draw.random() < 0.75:
            return array
        return self.g.input(f"setting{len(self.g.inputs)}", array.shape, dtype, values=array)

    def call(self, operator, x, since, outputs=1, attributes=None, **settings):
        """The settings are inputs since an opset, and attributes before it."""
        add, attributes = getattr(self.g, operator), attributes or {}
        if self.g.opset < since:
            return add(x, outputs=outputs, **settings, **attributes)
        return add(x, *map(self.setting, settings.values()), outputs=outputs, **attributes)

    def other(self, shape):
        """An earlier value or a constant that broadcasts to `shape`."""
        if self.draw.random() < 0.6:
            return self.draw.choice([n for n, a in self.arrays.items() if a.shape == shape])
        sizes = [self.draw.choice([1, size]) for size in shape]
        return self.g.weights(*sizes[self.draw.randint(0, len(shape)) :])


def _unary(r, g, x, shape):
    names = (
        "Abs Elu Erf Exp Gelu HardSigmoid LeakyRelu Mish Neg Relu Selu Sigmoid Sin Softplus Tanh"
    )
    return getattr(g, r.draw.choice(names.split()))(x)


def _binary(r, g, x, shape):
    operator = r.draw.choice([g.Add, g.Sub, g.Mul, g.Max, g.Min, g.Sum, g.Mean])
    return operator(*r.draw.sample([x, r.other(shape)], 2))


def _choice(r, g, x, shape):
    condition = g.Greater(x, 0.123)
    return g.Where(r.draw.choice([condition, g.Not(condition)]), r.other(shape), x)


def _reduction(r, g, x, shape):
    name = "Reduce" + r.draw.choice(["Sum", "Mean", "Max", "Min", "L1", "L2", "LogSumExp"])
    axes = sorted(r.draw.sample(range(len(shape)), r.draw.randint(1, min(2, len(shape)))))
    keeps = {"keepdims": r.draw.randint(0, 1)}
    return r.call(name, x, 13 if name == "ReduceSum" else 18, attributes=keeps, axes=axes)


def _row_wise(r, g, x, shape):
    return r.draw.choice([g.Softmax, g.LogSoftmax, g.LpNormalization])(x, axis=r.axis(shape))


def _reshape(r, g, x, shape):
    match r.draw.randrange(5):
        case 0:
            return g.Reshape(x, r.setting(r.draw.sample([-1, *shape[1:]], len(shape))))
        case 1:
            return g.Flatten(x, axis=r.axis(shape))
        case 2:
            return r.call("Unsqueeze", x, 13, axes=[r.axis(shape)])
        case 3:
            return r.call("Squeeze", x, 13, axes=[r.axis(shape)])
    rows = g.Gather(g.Shape(x), [0])
    return g.Reshape(x, g.Concat(rows, [-1], axis=0))


def _transpose(r, g, x, shape):
    return g.Transpose(x, perm=r.draw.sample(range(len(shape)), len(shape)))


def _slice(r, g, x, shape):
    bounds = {name: [r.draw.choice([-99, -3, -1, 0, 1, 2, 99])] for name in ("starts", "ends")}
    steps = {"steps": [r.draw.choice([-2, -1, 1, 1, 3])]} if g.opset >= 10 else {}
    return r.call("Slice", x, 10, **bounds, axes=[r.axis(shape)], **steps)


def _split(r, g, x, shape):
    axis = r.axis(shape)
    sizes = [shape[axis] // 3, shape[axis] - shape[axis] // 3]
    return r.draw.choice(r.call("Split", x, 13, 2, {"axis": axis}, split=sizes))


def _join(r, g, x, shape):
    return g.Concat(x, r.other(shape), x, axis=r.axis(shape))


def _pad(r, g, x, shape):
    mode = r.draw.choice(["constant", "edge", "reflect"])
    pads = [r.draw.choice([0, 0, min(2, size - 1)]) for size in shape * 2]
    return r.call("Pad", x, 11, attributes={"mode": mode}, pads=pads)


def _repeat(r, g, x, shape):
    if r.draw.random() < 0.5:
        return g.Tile(x, r.setting([r.draw.choice([1, 1, 2, 4]) for _ in shape]))
    return g.Expand(x, r.setting([r.draw.choice([1, 3 if n == 1 else n]) for n in (1, *shape)]))


def _gather(r, g, x, shape):
    axis = r.axis(shape)
    size, draw = shape[axis], g.random.integers
    if r.draw.random() < 0.5:
        indices = draw(-size, size, r.draw.choice([(), (5,), (2, 2)]))
        return g.Gather(x, r.setting(indices), axis=axis)
    indices = r.setting(draw(-size, size, shape))
    if r.draw.random() < 0.5:
        return g.GatherElements(x, indices, axis=axis)
    return g.ScatterElements(x, indices, g.Tanh(x), axis=axis, reduction="add")


def _product(r, g, x, shape):
    if r.draw.random() < 0.3:
        return g.Einsum(x, g.Tanh(x), equation="...ij,...kj->...ik")
    return g.MatMul(x, g.weights(r.draw.choice([1, 5, 8]), shape[-1]).T)


def _convolution(r, g, x, shape):
    draw, channels = r.draw.choice, (*shape, 1)[1]
    taps = [min(draw([1, 2, 3]), size) for size in shape[2:] or [1]]
    options = {"strides": [draw([1, 2]) for _ in taps]}
    if r.draw.random() < 0.3:
        options["auto_pad"] = draw(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        options["pads"] = [r.draw.randrange(size) for size in taps * 2]
    group = draw([1, channels])
    match r.draw.randrange(4):
        case 0:
            weights = r.setting(g.weights(2 * group, channels // group, *taps), "float32")
            return g.Conv(x, weights, g.weights(2 * group), group=group, **options)
        case 1:
            return g.ConvTranspose(x, g.weights(channels, 2, *taps), group=group, **options)
    if g.opset >= 10 and "pads" in options:
        options["ceil_mode"] = draw([0, 1])
    return draw([g.MaxPool, g.AveragePool])(x, kernel_shape=taps, **options)


def _resize(r, g, x, shape):
    scales = [1, 1, *(r.draw.choice([0.6, 0.7, 1, 1.3, 1.5, 2]) for _ in shape[2:])]
    mode, scales = r.draw.choice(["nearest", "linear", "cubic"]), r.setting(scales, "float32")
    if g.opset < 11:
        return (g.Resize if g.opset == 10 else g.Upsample)(x, scales, mode=mode)
    places = r.draw.choice(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
    options = {"coordinate_transformation_mode": places, "mode": mode}
    if mode == "nearest":
        options["nearest_mode"] = r.draw.choice(["floor", "ceil", "round_prefer_floor"])
    return g.Resize(x, np.zeros(0, np.float32), scales, **options)


def _by_data(r, g, x, shape):
    axis = r.axis(shape)
    if r.draw.random() < 0.3:
        count = r.draw.randint(1, shape[axis])
        return g.TopK(x, r.setting([count]), axis=axis, largest=r.draw.randint(0, 1), outputs=2)[0]
    flags = g.Greater(g.input(f"flags{len(g.inputs)}", [shape[axis]]), -0.5)
    if r.draw.random() < 0.5:
        return g.Compress(x, flags, axis=axis)
    return g.Gather(x, g.Reshape(g.NonZero(flags), [-1]), axis=axis)


def _running_total(r, g, x, shape):
    flags = {"exclusive": r.draw.randint(0, 1), "reverse": r.draw.randint(0, 1)}
    return g.CumSum(x, r.setting(r.axis(shape)), **flags)


def _inner(r, g, x, shape):
    return r.draw.choice([_unary, _binary, _product, _join, _pad, _convolution])(r, g, x, shape)


def _branch(r, g, x, shape):
    then, otherwise = g.body(lambda: [_inner(r, g, x, shape)]), g.body(lambda: [x])
    return g.If(r.setting(r.draw.random() < 0.7, "bool"), then_branch=then, else_branch=otherwise)


def _loop(r, g, x, shape):
    def step(_, going, carried):
        new = g.Tanh(_inner(r, g, carried, shape))
        return going, new, g.ReduceMax(new, keepdims=0)

    body = g.loop_body(step, "float32")
    return r.draw.choice(g.Loop(r.setting(r.draw.randint(1, 3)), True, x, body=body, outputs=2))


def _scan(r, g, x, shape):
    body = g.body(lambda total, row: [g.Tanh(g.Add(total, row))] * 2, "float32", "float32")
    options = {"scan_input_directions": [r.draw.randint(0, 1)], "scan_output_axes": [r.axis(shape)]}
    return g.Scan(g.weights(*shape[1:]), x, body=body, num_scan_inputs=1, outputs=2, **options)[1]


_STEPS = [
    *(_unary, _binary) * 2,
    *(_choice, _reduction, _row_wise, _reshape, _transpose, _slice, _split, _join, _pad, _repeat),
    *(_gather, _product, _convolution, _convolution, _resize, _by_data, _running_total),
    *(_branch, _loop, _scan),
]


def opened_graph(seed, folder):
    """One whose input `x` has some open sizes. Returns its file, and inputs that it takes."""
    grower = Grower(seed)
    outputs = grower.grow(8)
    axes = grower.g.inputs[0].type.tensor_type.shape.dim
    for n in grower.draw.sample(range(len(axes)), grower.draw.randint(1, len(axes))):
        axes[n].dim_param = f"size{n}"
    return grower.g.save(folder / "m.onnx", *outputs), grower.g.values


def other_inputs(source, values, draw):
    """The same, but for an `x` of other sizes."""
    sizes = source.inputs[0].shape
    shape = [
        n if isinstance(n, int) else draw.choice([n.typical, draw.randint(1, 19)]) for n in sizes
    ]
    return values | {"x": np.random.default_rng(shape).standard_normal(shape, np.float32)}
