"""Opens a user's text file, however an editor or a shell has saved it."""

import io
import json
from pathlib import Path


def open_text(path: Path, errors: str = "strict") -> io.TextIOWrapper:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark: what `json.loads` takes."""
    file = path.open("rb")
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors)
