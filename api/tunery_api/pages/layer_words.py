"""A record's workload as a layer, in the words of those who build models."""

import ast
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tunery_common.records import PLAN

Workload = Mapping[str, Any]

OPERATORS = {
    "conv": "Convolution",
    "dense": "Fully connected or 1x1 convolution",
    "block_dense": "Fully connected, with quantised blocks",
    "matmul": "Matrix product",
    "attention": "Attention",
    "rotary": "Rotary position embedding",
    "softmax": "Softmax",
    "normalise": "Layer or RMS normalisation",
    "max_pool": "Max pooling",
    "average_pool": "Average pooling",
    "concatenate": "Concatenation",
    "transpose": "Transpose",
    "chain": "Fused layers",
    PLAN: "Whole model",
}
_ACTIVATIONS = {
    "leaky_relu": "leaky ReLU",
    "sigmoid": "sigmoid",
    "tanh": "tanh",
    "erf": "erf",
    "hard_sigmoid": "hard sigmoid",
    "hard_swish": "hard swish",
    "gelu": "GELU",
    "tanh_gelu": "GELU",
    "square": "square",
    "cube": "cube",
    "round": "rounding",
    "quantise": "quantisation",
}
_ROUNDINGS = {
    "bfloat16": "inputs rounded to bfloat16",
    "rows": "inputs quantised row by row",
    "blocks": "inputs quantised block by block",
}
_ARITHMETIC: dict[Any, Callable[..., int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.USub: operator.neg,
    "quotient": operator.floordiv,
    "min": min,
    "max": max,
    "broadcast": max,
}


class Layer(NamedTuple):
    title: str
    details: list[str]


def describe_layer(kind: str, workload: Workload) -> Layer:
    try:
        open_sizes: list[int] = []
        layer = _describe(kind, _at_typical_sizes(workload, open_sizes))
    except Exception:  # An imported record may hold anything.
        return Layer(OPERATORS.get(kind, kind.replace("_", " ").capitalize()), [])
    return Layer(layer.title, layer.details + ["Open sizes, at typical values"] * bool(open_sizes))


def _describe(kind: str, workload: Workload) -> Layer:
    title, details = _LAYERS[kind](workload)
    if steps := list(dict.fromkeys(_fused_steps(workload))):
        details = [*details, f"with {_listed(steps)}"]
    details = [*details, *_types(workload)]
    if kind == "chain":
        return Layer(title, details)
    line = ", ".join(filter(None, details))
    return Layer(title, [line[:1].upper() + line[1:]] * bool(line))


def _convolution(conv: Workload) -> Layer:
    channels, filters, groups = conv["channels"], conv["filters"], conv.get("groups", 1)
    if groups == channels == filters > 1:
        return Layer(f"{_window(conv)} depthwise convolution, {channels} channels", _sliding(conv))
    grouped = f" in {groups} groups" * (groups > 1)
    title = f"{_window(conv)} convolution{grouped}, {channels} to {filters} channels"
    return Layer(title, _sliding(conv))


def _pooling(pool: Workload) -> Layer:
    kind, channels = OPERATORS[pool["operator"]].lower(), _count(pool["channels"], "channel")
    if all(
        pool[axis]["kernel"] == pool[axis]["size"] and pool[axis]["outputs"] == 1 for axis in "yx"
    ):
        return Layer(f"Global {kind}, {channels}", _sliding(pool)[:1])
    return Layer(f"{_window(pool)} {kind}, {channels}", _sliding(pool))


def _is_signal(layer: Workload) -> bool:
    return bool(layer["y"]["size"] == layer["y"]["kernel"] == 1 < layer["x"]["size"])


def _window(layer: Workload) -> str:
    height, width = layer["y"]["kernel"], layer["x"]["kernel"]
    return f"{width}-tap 1D" if _is_signal(layer) else f"{height}x{width}"


def _sliding(layer: Workload) -> list[str]:
    y, x, batch = layer["y"], layer["x"], layer["batch"]
    if _is_signal(layer):
        y, data = x, f"{_count(batch, 'signal')} of length {x['size']}"
    else:
        data = f"{_count(batch, 'image')} of {y['size']}x{x['size']}"
    details = [f"on {data}"]
    for name in ("stride", "dilation"):
        if (down := y.get(name, 1), across := x.get(name, 1)) != (1, 1):
            details.append(f"{name} {down}" + f"x{across}" * (across != down))
    return details


def _dense(dense: Workload) -> Layer:
    title = f"Fully connected layer or 1x1 convolution, {dense['depth']} to {dense['columns']}"
    return Layer(f"{title} channels", [f"on {_count(dense['rows'], 'vector')}"])


def _block_dense(dense: Workload) -> Layer:
    weights = f"{dense['bits']}-bit weights in blocks of {dense['block']}"
    title = f"Fully connected layer, {dense['depth']} to {dense['columns']} channels"
    return Layer(title, [f"on {_count(dense['rows'], 'vector')}", weights])


def _product(product: Workload) -> Layer:
    rows, depth, columns, batch = (product[name] for name in ("rows", "depth", "columns", "batch"))
    title = f"Matrix product, {rows}x{depth} by {depth}x{columns}"
    return Layer(title, [f"a batch of {batch}"] * (batch > 1))


def _attention(attention: Workload) -> Layer:
    # The heads are on the axes after the batch's. A sole axis is theirs.
    axes = attention["batch"]
    batch, heads = (axes[0], math.prod(axes[1:])) if axes[1:] else (1, math.prod(axes))
    queries, keys = attention["queries"], _count(attention["keys"], "key")
    details = [f"{queries} {'query' if queries == 1 else 'queries'} on {keys}"]
    details += [f"a batch of {batch}"] * (batch > 1) + ["masked"] * (len(attention["inputs"]) > 3)
    details += ["capped scores"] * bool(attention.get("cap"))
    return Layer(f"Attention, {_count(heads, 'head')} of size {attention['depth']}", details)


def _rotary(rotary: Workload) -> Layer:
    title = f"Rotary position embedding, heads of size {rotary['depth']}"
    return Layer(title, [f"on {_count(math.prod(rotary['batch']), 'vector')}"])


def _softmax(softmax: Workload) -> Layer:
    title = f"Softmax over {_count(softmax['channels'], 'value')}"
    return Layer(title, [f"on {_count(softmax['rows'], 'vector')}"])


def _normalisation(layer: Workload) -> Layer:
    title = f"{'Layer' if layer['centres'] else 'RMS'} normalisation over {layer['channels']}"
    return Layer(f"{title} channels", [f"on {_count(layer['rows'], 'vector')}"])


def _transpose(copy: Workload) -> Layer:
    title = f"Transpose, {copy['columns']}x{copy['rows']} to {copy['rows']}x{copy['columns']}"
    return Layer(title, [f"a batch of {copy['batch']}"] * (copy["batch"] > 1))


def _concatenation(copy: Workload) -> Layer:
    widths = copy["widths"]
    title = f"Concatenation of {_count(len(widths), 'tensor')}, to {sum(widths)} channels"
    return Layer(title, [f"on {_count(copy['rows'], 'vector')}"])


def _chain(chain: Workload) -> Layer:
    """Within one, a product is always applied to an image."""
    titles = [_LAYERS[layer["operator"]](layer).title for layer in chain["layers"]]
    titles = [title.removeprefix("Fully connected layer or ") for title in titles]
    first = next(layer for layer in chain["layers"] if "x" in layer)
    return Layer(f"{len(titles)} fused layers {_sliding(first)[0]}", titles)


def _plan(_: Workload) -> Layer:
    return Layer("A whole model", ["the kernels that were fastest when timed together"])


_LAYERS: dict[str, Callable[[Workload], Layer]] = {
    "conv": _convolution,
    "dense": _dense,
    "block_dense": _block_dense,
    "matmul": _product,
    "attention": _attention,
    "rotary": _rotary,
    "softmax": _softmax,
    "normalise": _normalisation,
    "max_pool": _pooling,
    "average_pool": _pooling,
    "concatenate": _concatenation,
    "transpose": _transpose,
    "chain": _chain,
    PLAN: _plan,
}


def _fused_steps(workload: Workload) -> Iterator[str]:
    """What the kernel does to each result before it stores it."""
    epilogue = workload.get("epilogue", {})
    steps = epilogue.get("steps", [])
    kinds = {f"operand{n}": kind for n, kind in enumerate(epilogue.get("operands", []))}
    # Exporters spell GELU and SiLU out, as a function that then multiplies its own input.
    is_gated = any(
        step["operation"] == "multiply"
        and all(isinstance(each, str) and each not in kinds for each in step["arguments"])
        for step in steps
    )
    gated = {"erf": "GELU", "sigmoid": "SiLU", "hard_sigmoid": "hard swish"} if is_gated else {}
    for step in steps:
        operation, arguments = step["operation"], step["arguments"]
        operands = {kinds.get(each) for each in arguments}
        if operands & {"element", "bytes"}:
            yield "a gate" if operation == "multiply" and "element" in operands else "a residual"
        elif operation in ("add", "subtract") and "channel" in operands:
            yield "bias"
        elif operation in ("multiply", "divide") and operands & {"channel", "scalar"}:
            yield "scaling"
        elif operation in ("at_least", "clip"):
            yield {(0,): "ReLU", (0, 6): "ReLU6"}.get(tuple(arguments[1:]), "clipping")
        elif operation in _ACTIVATIONS:
            yield gated.get(operation, _ACTIVATIONS[operation])


def _types(workload: Workload) -> Iterator[str]:
    """Nothing for float32."""
    given = workload.get("dtype", {})
    types = dict.fromkeys(("inputs", "constants"), given) if isinstance(given, str) else given
    inputs, weights = types.get("inputs", "float32"), types.get("constants", "float32")
    if inputs != "float32":
        yield "quantised to int8" if inputs == "uint8" else f"in {inputs}"
    elif weights != "float32" and "bits" not in workload:
        yield f"{weights} weights"
    if workload.get("rounds"):
        yield _ROUNDINGS[workload["rounds"]]


def _at_typical_sizes(item: Any, found: list[int]) -> Any:
    """An open size is stored as its formula, with the typical value of each name."""
    if isinstance(item, list):
        return [_at_typical_sizes(part, found) for part in item]
    if not isinstance(item, Mapping):
        return item
    if "typical" not in item:
        return {name: _at_typical_sizes(part, found) for name, part in item.items()}
    found.append(_evaluate(ast.parse(item["size"][:500], mode="eval").body, item["typical"]))
    return found[-1]


def _evaluate(node: ast.expr, values: Mapping[str, int]) -> int:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.Name(name):
            return int(values[name])
        case ast.UnaryOp(sign, operand):
            return _ARITHMETIC[type(sign)](_evaluate(operand, values))
        case ast.BinOp(left, sign, right):
            return _ARITHMETIC[type(sign)](_evaluate(left, values), _evaluate(right, values))
        case ast.Call(ast.Name(name), arguments):
            return _ARITHMETIC[name](*(_evaluate(each, values) for each in arguments))
    raise ValueError("it is no size")


def _count(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
