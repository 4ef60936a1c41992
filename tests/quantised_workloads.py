"""Seeded workloads on bytes."""

from tunery_compiler.workloads import Conv, MatMul
from tunery_compiler.workloads.dtypes import DTypes
from tunery_compiler.workloads.epilogue import Epilogue, Step


def _epilogue(operands, *steps):
    steps = tuple(Step(operation=operation, arguments=arguments) for operation, *arguments in steps)
    return Epilogue(operands=operands, steps=steps)


DEQUANTISE = _epilogue(("scalar",), ("multiply", "result", "operand0"))
REQUANTISE = _epilogue(
    ("channel", "channel", "scalar", "scalar", "scalar"),
    ("multiply", "result", "operand0"),
    ("add", "step0", "operand1"),
    ("quantise", "step1", "operand2", "operand3", "operand4"),
)
ADD_BYTES = _epilogue(
    ("channel", *["scalar"] * 3, "bytes", *["scalar"] * 4),
    ("multiply", "result", "operand0"),
    ("round", "step0", "operand1", "operand2"),
    ("multiply", "step1", "operand3"),
    ("multiply", "operand4", "operand5"),
    ("add", "step3", "step2"),
    ("quantise", "step4", "operand6", "operand7", "operand8"),
)


def quantised(work, draw, small_weights=False):
    """On bytes, with any of the epilogues and outputs that go with them."""
    plain = "int32" if work.is_product else "float32" if "average" in work.operator else "uint8"
    endings = [(Epilogue(), plain), (DEQUANTISE, "float32"), (REQUANTISE, "int8")]
    epilogue, outputs = draw.choice([*endings, (ADD_BYTES, "uint8")])
    constants = "uint8" if isinstance(work, MatMul) else "float32"
    if work.weight_shape:
        constants = "int8" if small_weights else draw.choice(["int8", "int8", "int16"])
    dtypes = DTypes(inputs="uint8", constants=constants, outputs=outputs)
    marks = {"small_weights": small_weights, "small_sums": isinstance(work, Conv)}
    return work.model_copy(update={"dtypes": dtypes, "epilogue": epilogue, **marks})
