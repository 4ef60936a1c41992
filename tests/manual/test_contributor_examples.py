"""The examples for those who change Tunery."""

from tests.documents import example
from tests.repository import CHECKOUT


def test_the_converter_is_the_compilers_own():
    """So ONNX's node tests run it."""
    converter = example("architecture.md#adding-an-operator")
    assert any(converter in path.read_text() for path in CHECKOUT.glob("compiler/**/*.py"))
