"""MatMulBnb4, whose weights of 4 bits index a table of floats. They are widened when compiling."""

import numpy as np
import onnx_ir as ir

from tunery_compiler.frontend.expansions.registry import MICROSOFT, Spelling, expands
from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import new_constant

_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
# Dettmers et al., 2023, "QLoRA": quantiles of the normal distribution.
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
_TABLES = {0: np.array([*_FP4, *-_FP4], np.float32), 1: np.array(_NF4, np.float32)}


@expands(MICROSOFT, "MatMulBnb4", also=("K", "N", "transB"))
def table_product(
    spelling: Spelling,
    data: ir.Value,
    packed: ir.Value,
    scales: ir.Value,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    **sizes: int,
) -> ir.Value:
    pairs, factors = nodes.constant(packed), nodes.constant(scales)
    if pairs is None or factors is None:
        raise spelling.unsupported("weights that are no constants")
    if not sizes.get("transB", 1):
        raise spelling.unsupported("transB=0")
    depth, columns = sizes.get("K", 0), sizes.get("N", 0)
    spelling.require(quant_type in _TABLES, "quant_type must be 0 or 1")
    spelling.require(min(depth, columns, block_size) > 0, "K, N and block_size must be positive")
    count = depth * columns
    fits = 2 * pairs.size >= count and factors.size * block_size >= count
    spelling.require(fits and pairs.dtype == np.uint8, "the weights do not fit K and N")
    codes = np.stack([pairs >> 4, pairs & 15], axis=-1).ravel()[:count]
    weights = _TABLES[quant_type][codes] * factors.ravel()[np.arange(count) // block_size]
    matrix = weights.reshape(columns, depth).T.astype(nodes.dtype(data), order="C")
    return spelling.operator("MatMul", data, new_constant(matrix))
