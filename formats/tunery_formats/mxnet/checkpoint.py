"""Checks that a symbol and its parameters belong together, and reads their signature."""

import filecmp
import re
from pathlib import Path

from tunery.documents import TensorSpec
from tunery.errors import InputError, some
from tunery_common.limits import Limits
from tunery_formats.mxnet import signature
from tunery_formats.mxnet.params import NO_PARAMS, Parameter, read_params
from tunery_formats.mxnet.symbol import VARIABLE, read_symbol
from tunery_formats.uploads import PARAMS_FILE, SYMBOL_FILE, ModelContents, Upload


def read_checkpoint(
    symbol_file: Upload, params_files: list[Upload], folder: Path, limits: Limits | None
) -> ModelContents:
    symbol = read_symbol(symbol_file)
    if limits:
        count = sum(node.operator != VARIABLE for node in symbol.nodes)
        limits.check("graph_nodes", count, f"{symbol_file.name!r} has {count:,} nodes")
    nodes = signature.needed_nodes(symbol)
    params_file = _sole(params_files)
    parameters = read_params(params_file) if params_file else {}
    if missing := [name for name in signature.weight_names(nodes) if name not in parameters]:
        raise _incomplete(symbol_file, params_file, missing, parameters)
    inputs = signature.input_names(nodes, parameters)
    if not inputs:
        raise InputError(
            "invalid_model",
            f"{symbol_file.name!r} has no input: the parameters give a value for each of its "
            "variables. Save them again without the data.",
        )

    files = {name: folder / name for name in (SYMBOL_FILE, PARAMS_FILE)}
    files[SYMBOL_FILE].write_text(symbol.text, "ascii")
    if params_file:
        files[PARAMS_FILE] = params_file.path
    else:
        files[PARAMS_FILE].write_bytes(NO_PARAMS)
    return ModelContents(
        name=symbol_file.name,
        format="mxnet",
        files=files,
        inputs=[_spec(name) for name in inputs],
        outputs=[_spec(name) for name in signature.output_names(symbol)],
    )


def _sole(files: list[Upload]) -> Upload | None:
    # The last epoch is often not the best, so a guess could be silently wrong.
    if not all(filecmp.cmp(files[0].path, other.path, shallow=False) for other in files[1:]):
        raise InputError(
            "invalid_model",
            f"There are several parameter files: {some(sorted(file.name for file in files))}. "
            "Send only that of the epoch to compile.",
        )
    return files[0] if files else None


def _incomplete(
    symbol: Upload, params: Upload | None, missing: list[str], parameters: dict[str, Parameter]
) -> InputError:
    if params is None:
        problem = (
            f"{symbol.name!r} is an MXNet graph without its weights ({some(missing)}). "
            "Send the *.params file with it."
        )
    elif _are_attribute_paths(parameters):
        # Pairing them by order or by shape could swap two layers unnoticed.
        problem = (
            f"{params.name!r} comes from save_parameters(), whose names "
            f"({some(list(parameters))}) are not the symbol's ({some(missing)}). Load it into "
            "the network, and send the two files that net.export() writes."
        )
    else:
        problem = (
            f"{params.name!r} lacks weights that {symbol.name!r} needs: {some(missing)}. "
            "Send the symbol and the *.params file that were saved together."
        )
    return InputError("incomplete_model", problem)


def _are_attribute_paths(parameters: dict[str, Parameter]) -> bool:
    """As in `features.0.weight`, or the bare `weight` of a single layer."""
    return any(re.search(r"(^|\.)(weight|gamma|[lr]0_i2h_weight)$", name) for name in parameters)


def _spec(name: str) -> TensorSpec:
    return TensorSpec(name=name, dtype="float32", shape=None)  # The files say neither.
