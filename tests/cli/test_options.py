import click
import pytest

from tunery_cli import options

SHAPE = click.Option(["--shape"], metavar="NAME=1,3,224,224")


def shapes(*items):
    return options.shapes(None, SHAPE, items)


@pytest.mark.parametrize(
    "text", ["1,3,22", "1x3x22", "1X3X22", "[1, 3, 22]", "(1, 3, 22,)", "1 3 22", "1 \u00d7 3*22"]
)
@pytest.mark.parametrize("name", ["data", "input:0", "a/b:0", "x=y", "x"])
def test_a_shape_is_read_however_it_is_typed(name, text):
    assert shapes(f"{name}={text}") == [{name: [1, 3, 22]}]
    assert shapes(text) == [{options.UNNAMED: [1, 3, 22]}]


def test_a_repeated_input_gives_a_set_for_each_shape():
    assert shapes("a=1,4", "b=7", "a=8,4") == [{"a": [1, 4], "b": [7]}, {"a": [8, 4], "b": [7]}]
    assert shapes("1,4", "8,4") == [{options.UNNAMED: [1, 4]}, {options.UNNAMED: [8, 4]}]
    with pytest.raises(click.BadParameter, match="Give input 'b' one shape, or 3"):
        shapes("a=1", "a=2", "a=3", "b=1", "b=2")


@pytest.mark.parametrize("text", ["1,,3", "-1,3", "0x3", "1.5", "n,3", "data:1,3", "9" * 5000])
def test_what_is_no_shape_is_refused(text):
    with pytest.raises(click.BadParameter, match="is no shape"):
        shapes(text)
