"""DFT and STFT become products with constant bases.

A long transform is cut into short ones, by Cooley and Tukey's rule. A length with no small factor
becomes a convolution of a longer one, by Bluestein's. Rows have the shape [count, length, parts],
where the parts are the real one, and perhaps the imaginary one.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.graph import nodes, windows
from tunery_compiler.graph.passes.canonicalise import short_frames
from tunery_compiler.graph.rewrite import Rewrite, new_constant
from tunery_compiler.workloads import Axis, dims
from tunery_compiler.workloads.dims import Dim
from tunery_compiler.workloads.signature import Shape

_LONGEST_BASIS = 256
_BEST_RADIX = 32
_FEWEST_PRODUCTS = 2**14  # A smaller transform is left to its default kernel, which has float64.


def expand_fourier(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "DFT", "STFT"):
        data = nodes.operands(node)[0]
        if data.dtype == ir.DataType.FLOAT and nodes.has_elements(data):
            shape = nodes.shape(data)
            if node.op_type == "STFT" and len(shape) == 2:  # A real signal.
                shape = (*shape, 1)
            if len(shape) > 1 and shape[-1] in (1, 2):
                (_expand_dft if node.op_type == "DFT" else _expand_stft)(node, shape)


def _expand_dft(node: ir.Node, shape: Shape) -> None:
    data, given = nodes.operands(node)[0], [*node.inputs, None, None]
    default = -2 if nodes.opset_of(node) >= 20 else 1
    axes = nodes.fixed_setting(node, 2) if given[2] else [nodes.attribute(node, "axis", default)]
    if not axes or not -len(shape) <= axes[0] < len(shape) - 1 or axes[0] == -1:
        return
    axis = axes[0] % len(shape)
    length, *_ = nodes.setting(node, 1, "", [shape[axis]]) or [0]
    inverse, onesided = nodes.attribute(node, "inverse"), nodes.attribute(node, "onesided")
    *others, parts = (*shape[:axis], *shape[axis + 1 :])
    if not isinstance(length, int) or (inverse and onesided) or _is_small(others, length):
        return
    rewrite, last = Rewrite(node), len(others)
    order = [*range(axis), *range(axis + 1, last + 1), axis, last + 1]
    rows = _with_length(rewrite, rewrite.transpose(data, order), length)
    rows = rewrite.reshape(rows, (dims.product(others), length, parts))
    bins = length // 2 + 1 if onesided else length
    result = _transform(rewrite, rows, bins, 1 if inverse else -1)
    if inverse:
        result = rewrite.operator("Mul", result, new_constant(np.float32(1 / length)))
    result = rewrite.reshape(result, (*others, bins, 2))
    rewrite.finish(rewrite.transpose(result, np.argsort(order).tolist()))


def _expand_stft(node: ir.Node, shape: Shape) -> None:
    signal, _, window, *_ = [*node.inputs, None]
    if signal is None or not nodes.suits_templates(node) or len(shape) != 3:
        return
    if window and not nodes.is_fixed(window):
        return
    step = nodes.fixed_setting(node, 1)
    length = nodes.fixed_setting(node, 3, "", nodes.fixed_shape(window) if window else None)
    if not step or not length or step[0] < 1 or (window and list(nodes.shape(window)) != length):
        return
    (batch, samples, parts), frames = shape, nodes.shape(node.outputs[0])[1]
    if _is_small([batch, frames], length[0]) or dims.greatest(samples) < length[0]:
        return
    rewrite = Rewrite(node)
    bins = length[0] // 2 + 1 if nodes.attribute(node, "onesided", 1) else length[0]
    axis = Axis(size=samples, kernel=length[0], stride=step[0], outputs=frames)
    rows = windows.unfolded(rewrite, rewrite.reshape(signal, shape), 1, axis)
    weights = nodes.constant(window) if window else np.ones(length)
    if length[0] <= short_frames.LONGEST and weights is not None:
        factors = short_frames.factors(length[0])[:, :bins] * weights[:, None]
        result = _product(rewrite, rewrite.reshape(rows, (batch * frames, *length, parts)), factors)
    else:
        if window:
            rows = rewrite.operator("Mul", rows, rewrite.reshape(window, (*length, 1)))
        rows = rewrite.reshape(rows, (batch * frames, *length, parts))
        result = _transform(rewrite, rows, bins, -1)
    rewrite.finish(rewrite.reshape(result, (batch, frames, bins, 2)))


def _is_small(rows: Sequence[Dim], length: int) -> bool:
    return length < 1 or dims.greatest(dims.product(rows)) * length**2 < _FEWEST_PRODUCTS


def _transform(rewrite: Rewrite, rows: ir.Value, bins: int, sign: int) -> ir.Value:
    """The first `bins` sums of each row, with factors of exp(sign * 2 pi i n k / length)."""
    count, length, parts = nodes.shape(rows)
    assert isinstance(length, int) and isinstance(parts, int)
    if length <= _LONGEST_BASIS:
        return _product(rewrite, rows, _roots(np.outer(range(length), range(bins)), length, sign))
    radices = [n for n in range(2, _LONGEST_BASIS + 1) if length % n == 0]
    if not radices:
        return _by_convolution(rewrite, rows, length, bins, sign)
    radix = min(radices, key=lambda n: abs(math.log(n / min(length**0.5, _BEST_RADIX))))
    rest, rest_bins = length // radix, -(-bins // radix)

    # The short transforms give their real parts before their imaginary ones, in whole vectors.
    columns = _swapped(rewrite, rows, (count, radix, rest * parts))
    basis = _as_matrices(_roots(np.outer(range(radix), range(radix)), radix, sign))[:parts]
    matrix = basis.transpose(0, 2, 1, 3).reshape(parts * radix, 2 * radix)
    columns = rewrite.reshape(columns, (count * rest, parts * radix))
    short = rewrite.operator("MatMul", columns, new_constant(matrix))
    twiddles = _roots(np.outer(range(rest), range(radix)), length, sign)
    turned = _times(rewrite, rewrite.reshape(short, (count, rest, 2, radix)), twiddles, axis=-2)

    inner = _swapped(rewrite, turned, (count, rest * 2, radix))
    inner = _transform(rewrite, rewrite.reshape(inner, (count * radix, rest, 2)), rest_bins, sign)
    result = rewrite.transpose(rewrite.reshape(inner, (count, radix, rest_bins, 2)), (0, 2, 1, 3))
    return _with_length(rewrite, rewrite.reshape(result, (count, rest_bins * radix, 2)), bins)


def _product(rewrite: Rewrite, rows: ir.Value, factors: Array) -> ir.Value:
    """`factors` are complex, by sample and bin."""
    (count, length, parts), bins = nodes.shape(rows), factors.shape[1]
    matrix = _as_matrices(factors)[: dims.typical(parts)].transpose(2, 0, 3, 1)
    flat = rewrite.reshape(rows, (count, length * parts))
    product = rewrite.operator("MatMul", flat, new_constant(matrix.reshape(-1, bins * 2)))
    return rewrite.reshape(product, (count, bins, 2))


def _by_convolution(
    rewrite: Rewrite, rows: ir.Value, length: int, bins: int, sign: int
) -> ir.Value:
    longer = 1 << (length + bins).bit_length()
    chirp = _roots(np.arange(length) ** 2, 2 * length, sign)
    response = np.zeros(longer, complex)
    response[:bins], response[:-length:-1] = chirp[:bins].conj(), chirp[1:].conj()
    padded = _with_length(rewrite, _times(rewrite, rows, chirp), longer)
    spectrum = _times(
        rewrite, _transform(rewrite, padded, longer, -1), np.fft.fft(response) / longer
    )
    return _times(rewrite, _transform(rewrite, spectrum, bins, 1), chirp[:bins])


def _roots(powers: Array, length: int, sign: int) -> Array:
    """Rounded, so that what should be 0 is."""
    return np.exp(sign * 2j * np.pi * (powers % length) / length).round(12)


def _as_matrices(factors: Array) -> Array:
    """What each part of a number gives to each part of its product, on two new first axes."""
    return np.array([[factors.real, factors.imag], [-factors.imag, factors.real]], np.float32)


def _times(rewrite: Rewrite, numbers: ir.Value, factors: Array, axis: int = -1) -> ir.Value:
    """`axis` has the parts, and `factors` lacks it."""
    shape, shares = nodes.shape(numbers), np.moveaxis(_as_matrices(factors), 1, axis)
    terms = [
        rewrite.operator(
            "Mul", rewrite.slice(numbers, len(shape) + axis, n, n + 1), new_constant(x)
        )
        for n, x in enumerate(shares[: 1 if shape[axis] == 1 else 2])
    ]
    return rewrite.operator("Add", *terms) if terms[1:] else terms[0]


def _swapped(rewrite: Rewrite, value: ir.Value, matrices: Shape) -> ir.Value:
    return rewrite.transpose(rewrite.reshape(value, matrices), (0, 2, 1))


def _with_length(rewrite: Rewrite, rows: ir.Value, length: int) -> ir.Value:
    """Cut short, or lengthened with zeros."""
    *outer, given, _ = nodes.shape(rows)
    if dims.is_at_most(length, given):
        return rewrite.slice(rows, len(outer), 0, length)
    pads = [*[0] * (2 * len(outer) + 2), length - given, 0]
    return rewrite.operator("Pad", rows, rewrite.sizes(pads))
