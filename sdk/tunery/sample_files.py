"""Files of arrays that come with a model's files. They are samples, and are never passed over."""

import zipfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from tunery.errors import InputError, some

_CLUTTER_FOLDERS = {"__MACOSX", ".ipynb_checkpoints", ".git"}


def is_clutter(name: PurePosixPath) -> bool:
    """Whether a system or a tool has left it among the user's files."""
    return name.name.startswith("._") or not _CLUTTER_FOLDERS.isdisjoint(name.parts)


def names_arrays(name: str) -> bool:
    path = PurePosixPath(name)
    # macOS keeps a file's attributes beside it, under "._" and its name.
    return path.suffix.lower() in (".npz", ".npy") and not path.name.startswith("._")


def split_samples(
    files: Sequence[Path], inputs: Path | None = None, outputs: Path | None = None
) -> tuple[list[Path], Path | None]:
    """The model's files, and the sample inputs: `inputs`, or else the one .npz among `files`."""
    # A model's external data may have any name.
    arrays = [file for file in files if names_arrays(file.name) and zipfile.is_zipfile(file)]
    named = [file for file in (inputs, outputs) if file]
    spare = [file for file in arrays if not any(map(file.samefile, named))]
    if not (model := [file for file in files if file not in arrays]) and arrays:
        raise no_model([file.name for file in arrays])
    if spare and inputs:
        raise not_of_the_model([file.name for file in spare])
    if spare[1:]:
        raise InputError(
            "invalid_samples",
            f"Cannot tell which of {some([file.name for file in spare])} holds the sample inputs. "
            "Give only that one with the model's files.",
        )
    return model, spare[0] if spare else inputs


def no_model(names: Sequence[str]) -> InputError:
    message = f"There are only arrays in {some(names)}. Add the model's files."
    return InputError("invalid_model", message)


def not_of_the_model(names: Sequence[str]) -> InputError:
    return InputError(
        "unused_samples",
        f"The model does not use the arrays in {some(names)}. Leave them out of its files. "
        "To verify with them, give them as samples, in an .npz file.",
    )
