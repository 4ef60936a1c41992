"""The ways in which editors and shells save text."""

import pytest

_WIDE = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")


def saved(text, encoding):
    codec, _, mark = encoding.partition(" ")
    return ("\ufeff" * bool(mark) + text).encode(codec)


every_encoding = pytest.mark.parametrize(
    "encoding", [codec + mark for codec in ("utf-8", *_WIDE) for mark in ("", " with a BOM")]
)
