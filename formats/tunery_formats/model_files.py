"""Tells which of the files that came together are the model, and in which format."""

import tempfile
from pathlib import Path

from tunery.errors import InputError, some
from tunery_common.limits import Limits
from tunery_formats.mxnet.checkpoint import read_checkpoint
from tunery_formats.onnx_files import read_onnx, read_onnx_in_place
from tunery_formats.sniffing import ONNX_START, PARAMS_START, is_symbol, start_of
from tunery_formats.uploads import ModelContents, Upload


def read_model(files: list[Upload], folder: Path, limits: Limits) -> ModelContents:
    """`folder` takes what has to be rewritten."""
    symbols = [f for f in files if is_symbol(f.path) or _ends(f, "-symbol.json")]
    params = [f for f in files if start_of(f.path).startswith(PARAMS_START) or _ends(f, ".params")]
    others = [file for file in files if file not in symbols + params]
    models = [file for file in others if _ends(file, ".onnx")] + symbols
    if not models and params:
        raise InputError(
            "incomplete_model",
            f"{params[0].name!r} holds the weights of an MXNet model, but not its graph. Send "
            "the *-symbol.json with it, which net.export() and save_checkpoint() write.",
        )
    models = models or [f for f in others if start_of(f.path).startswith(ONNX_START)] or others
    if len(models) != 1:
        names = some([file.name for file in models])
        raise InputError(
            "invalid_model",
            f"Cannot tell which of {names} is the model. Send exactly one *.onnx, with its "
            "external data if it has any, or one MXNet *-symbol.json with its *.params.",
        )
    if symbols:
        return read_checkpoint(models[0], params, folder, limits)
    return read_onnx(models[0], [file for file in files if file is not models[0]], limits)


def read_in_place(path: Path, params: Path | None) -> ModelContents:
    """The signature of a model of this machine's own."""
    main = Upload(name=str(path), path=path)
    try:
        if params is None and not is_symbol(path):
            return read_onnx_in_place(path)
        if params is None:
            raise InputError(
                "incomplete_model", f"{main.name!r} is an MXNet symbol. Give `params`."
            )
        with tempfile.TemporaryDirectory() as folder:
            return read_checkpoint(
                main, [Upload(name=str(params), path=params)], Path(folder), None
            )
    except OSError as error:
        message = f"Cannot read {error.filename}: {error.strerror}."
        raise InputError("unreadable_file", message) from error


def _ends(file: Upload, ending: str) -> bool:
    return file.name.lower().endswith(ending)
