"""Seeded workloads for each template."""

from tunery_compiler.kernels.catalogue import TEMPLATES
from tunery_compiler.workloads import (
    Attention,
    Axis,
    BlockDense,
    Chain,
    Concatenate,
    Conv,
    Dense,
    MatMul,
    Normalise,
    Pool,
    Rotary,
    Softmax,
    Transpose,
    View,
)
from tunery_compiler.workloads.epilogue import Epilogue, Step

DECODER_TEMPLATES = ("attention_step", "block_dense", "rotary")  # They have tests of their own.
# These have too, and take only fixed sizes.
FIXED_TEMPLATES = ("compact_winograd", "strassen", "depth_first", "layer_by_layer")
FLOAT_TEMPLATES = [
    template
    for template in TEMPLATES
    if "float32" in template.input_types
    and template.name not in DECODER_TEMPLATES + FIXED_TEMPLATES
]

RESIDUAL = Epilogue(
    operands=("channel", "element"),
    steps=(
        Step(operation="add", arguments=("result", "operand0")),
        Step(operation="subtract", arguments=("step0", "operand1")),
        Step(operation="leaky_relu", arguments=("step1", 0.1)),
    ),
)


def _one_step(operation, *numbers):
    return Epilogue(steps=(Step(operation=operation, arguments=("result", *numbers)),))


# Those that could lose a NaN: to a maximum, a clamp, or a product that is taken to be zero.
EDGY_EPILOGUES = {
    "relu": _one_step("at_least", 0.0),
    "clip": _one_step("clip", 0.0, 6.0),
    "hard_swish": _one_step("hard_swish"),
    "gelu": _one_step("gelu"),
    "tanh": _one_step("tanh"),
    "sigmoid": _one_step("sigmoid"),
    "times_zero": _one_step("multiply", 0.0),
}


def axis(draw, kernel=None, stride=None, dilation=None, ceil_mode=False):
    kernel = kernel or draw.choice([1, 2, 3, 3, 5, 7, 35])
    stride, dilation = stride or draw.randint(1, 3), dilation or draw.choice([1, 1, 2])
    before, after = draw.randint(0, kernel // 2), draw.randint(0, kernel // 2)
    span = (kernel - 1) * dilation + 1
    size = span + draw.randint(0, 17)
    outputs = (size + before + after - span + (stride - 1) * ceil_mode) // stride + 1
    if ceil_mode and (outputs - 1) * stride >= size + before:
        outputs -= 1
    return Axis(
        size=size,
        kernel=kernel,
        stride=stride,
        dilation=dilation,
        before=before,
        after=after,
        outputs=outputs,
    )


def view(draw, shape, may_repeat=(), gap=0):
    """Axes in any order but for the last. Those in `may_repeat` may have a stride of 0."""
    strides, step = [0] * len(shape), 1
    for place in [len(shape) - 1, *draw.sample(range(len(shape) - 1), len(shape) - 1)]:
        if place not in may_repeat or draw.random() < 0.5:
            strides[place], step = step, step * shape[place] + gap
    return View(size=step + gap, offset=gap, strides=strides)


def attention(draw, most_queries=200):
    batch = [draw.randint(1, 3) for _ in range(draw.randint(0, 2))]
    queries, keys = (draw.choice([1, 4, 17, 50, 130, 200]) for _ in "qk")
    queries = max(queries, 5) if most_queries > 3 else draw.randint(1, most_queries)
    depth, columns = (draw.choice([1, 8, 20, 64]) for _ in "dc")
    shapes = [(queries, depth), (keys, depth), (keys, columns)]
    inputs = [view(draw, (*batch, *s), range(len(batch)), draw.choice([0, 5])) for s in shapes]
    masks = [
        view(draw, (*batch, keys, queries), range(len(batch) + 2))
        for _ in range(draw.choice([0, 1, 1, 2]))
    ]
    return Attention(
        batch=batch,
        queries=queries,
        keys=keys,
        depth=depth,
        columns=columns,
        scale=draw.choice([1, -0.3]),
        inputs=inputs + masks[:1],
        output=view(draw, (*batch, queries, columns)),
        zeroes_nan=draw.random() < 0.5,
        selects=draw.random() < len(masks) / 2,
        selector=masks[1] if len(masks) > 1 else None,
        cap=3.0 if keys == 17 else None,
    )


def rotary(draw, batch):
    shape = (*batch, draw.choice([2, 20, 64, 80]))
    views = [view(draw, shape, range(len(batch))) for _ in range(3)]
    return Rotary(batch=batch, depth=shape[-1], inputs=views)


def wide_conv(draw, **common):
    """A wide window, a strided one, or a model's first layer."""
    kernel, stride = draw.choice([(4, 1), (5, 1), (3, 2), (3, 2), (4, 2), (5, 2), (7, 2), (11, 4)])
    is_first = stride > 2 or draw.random() < 0.4
    return Conv(
        y=axis(draw, kernel, stride, 1),
        x=axis(draw, kernel, stride, 1),
        channels=(8 if stride == 1 else draw.choice([2, 3])) if is_first else draw.choice([9, 32]),
        filters=draw.choice([8, 17, 64]),
        planar_input=is_first and draw.random() < 0.7,
        **common,
    )


def chain(draw):
    batch, channels = draw.randint(1, 3), draw.choice([3, 8])
    sizes, layers = [draw.randint(20, 45), draw.randint(9, 30)], []
    kinds = [
        draw.choice(["conv", "conv", "dense", "depthwise"]),
        draw.choice(["depthwise", "pool"]),
    ]
    for kind in kinds + draw.choices(["dense", "depthwise", "pool"], k=draw.randint(0, 3)):
        common, filters = (
            {"epilogue": draw.choice([Epilogue(), RESIDUAL])},
            draw.choice([8, 24, 35]),
        )
        if kind == "dense":
            rows = batch * sizes[0] * sizes[1]
            layers.append(Dense(rows=rows, depth=channels, columns=filters, **common))
        else:
            kernel, stride = draw.choice([1, 3, 3, 5, 7]), draw.choice([1, 1, 2])
            dilation = 2 if kernel == 3 and draw.random() < 0.2 else 1
            y, x = (_over(draw, size, kernel, stride, dilation) for size in sizes)
            common |= {"batch": batch, "y": y, "x": x, "channels": channels}
            sizes = [y.outputs, x.outputs]
        if kind == "conv":
            layers.append(Conv(filters=filters, planar_input=draw.random() < 0.7, **common))
        elif kind == "depthwise":
            layers.append(Conv(filters=channels, groups=channels, **common))
        elif kind == "pool":
            layers.append(Pool(operator=draw.choice(["max_pool", "average_pool"]), **common))
        channels = layers[-1].output_shape[-1]
    return Chain(layers=layers)


def _over(draw, size, kernel, stride, dilation):
    span = (kernel - 1) * dilation + 1
    before, after = (draw.randint(0, kernel // 2) if size > span else span // 2 for _ in "ba")
    outputs = (size + before + after - span) // stride + 1
    window = {"kernel": kernel, "stride": stride, "dilation": dilation}
    return Axis(size=size, before=before, after=after, outputs=outputs, **window)


def workload_for(name, draw):
    def size():
        return draw.choice([1, 3, 8, 17, 32, 50, 96])

    common = {"epilogue": draw.choice([Epilogue(), RESIDUAL])}
    if name == "dense":
        return Dense(rows=size(), depth=size() * draw.choice([1, 24]), columns=size(), **common)
    if name == "strassen":
        depth, columns = draw.choice([256, 288, 768]), draw.choice([256, 320, 384])
        return Dense(rows=draw.choice([96, 101, 300]), depth=depth, columns=columns, **common)
    if name in ("depth_first", "layer_by_layer"):
        return chain(draw)
    if name == "attention":
        return attention(draw)
    if name == "attention_step":
        return attention(draw, most_queries=3)
    if name == "rotary":
        return rotary(draw, [size(), 3, size()])
    if name == "block_dense":
        zeros = draw.choice([None, "uint8", "float32"])
        return BlockDense(
            rows=size(),
            depth=size() * 4,
            columns=size(),
            bits=draw.choice([4, 8]),
            block=draw.choice([16, 32, 128]),
            scales=draw.choice(["float32", "bfloat16"]),
            zeros=zeros,
            rounds=None if zeros == "float32" else draw.choice([None, "blocks"]),
            **common,
        )
    if name == "softmax":
        return Softmax(rows=size(), channels=size() + 1, **common)
    if name == "normalise":
        centres = draw.random() < 0.5
        return Normalise(rows=size(), channels=size() + 7, centres=centres, epsilon=0.1, **common)
    if name == "concatenate":
        return Concatenate(
            rows=size(), widths=[size() for _ in range(draw.randint(1, 4))], **common
        )
    common["batch"] = draw.randint(1, 3)
    if name == "matmul":
        return MatMul(rows=size(), depth=size(), columns=size(), **common)
    if name == "transpose":
        return Transpose(rows=size(), columns=size(), **common)
    if name == "winograd_conv":
        y, x = axis(draw, 3, 1, 1), axis(draw, 3, 1, 1)
        return Conv(y=y, x=x, channels=size() + 7, filters=size() + 7, **common)
    if name == "wide_winograd":
        return wide_conv(draw, **common)
    if name == "compact_winograd":
        y, x = (_over(draw, draw.randint(1, most), 3, 1, 1) for most in (4, 12))
        return Conv(y=y, x=x, channels=draw.choice([32, 96, 128]), filters=size() + 7, **common)
    if name == "signal_conv":
        x = axis(draw, kernel=draw.choice([3, 5, 35]))
        x = x.model_copy(update={"before": x.before + x.stride, "outputs": x.outputs + 1})
        return Conv(y=Axis(size=1, outputs=1), x=x, channels=size(), filters=size(), **common)
    if name.endswith("pool"):
        y, x = (axis(draw, ceil_mode=draw.random() < 0.5) for _ in "yx")
        counts_padding = draw.random() < 0.5
        return Pool(
            operator=name, y=y, x=x, channels=size(), counts_padding=counts_padding, **common
        )
    common |= {"y": axis(draw, kernel=draw.randint(1, 4)), "x": axis(draw)}
    if name == "depthwise_conv":
        channels = size() + 1
        return Conv(channels=channels, filters=channels, groups=channels, **common)
    if name == "grouped_conv":
        groups, width = draw.randint(2, 7), draw.choice([2, 4, 8, 16])
        return Conv(channels=groups * width, filters=groups * width, groups=groups, **common)
    groups, depth = draw.choice([1, 1, 2, 3]), draw.choice([1, 3, 16])
    filters, planar = groups * (size() + 1), depth < 16 and draw.random() < 0.5
    return Conv(
        channels=groups * depth, filters=filters, groups=groups, planar_input=planar, **common
    )
