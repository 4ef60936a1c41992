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


@pytest.mark.parametrize(
    "text",
    [
        "?,3,16..64",
        "?x3x16..64",
        "[?, 3, 16 .. 64]",
        "? 3 16 .. 64",
        "?,3,16...64",
        "?,3,16\u202664",
        "\uff08\uff1f\uff0c\uff13\uff0c\u300016\uff0e\uff0e64\uff09",
        "\t?,\u00a03, 16..64\r\n",
    ],
)
def test_open_sizes_are_read_however_they_are_typed(text):
    assert shapes(f"x={text}") == [{"x": ["?", 3, "16..64"]}]


def test_a_range_may_lack_an_end():
    assert shapes("x=16.. 32 ..8") == shapes("x=16..,32, ..8") == [{"x": ["16..", 32, "..8"]}]


def test_a_repeated_input_gives_a_set_for_each_shape():
    assert shapes("a=1,4", "b=7", "a=8,4") == [{"a": [1, 4], "b": [7]}, {"a": [8, 4], "b": [7]}]
    assert shapes("1,4", "8,4") == [{options.UNNAMED: [1, 4]}, {options.UNNAMED: [8, 4]}]
    with pytest.raises(click.BadParameter, match="Give input 'b' one shape, or 3"):
        shapes("a=1", "a=2", "a=3", "b=1", "b=2")


@pytest.mark.parametrize(
    "text",
    [
        "1,,3",
        "-1,3",
        "0x3",
        "1.5",
        "n,3",
        "data:1,3",
        "9" * 5000,
        "8..4",
        "2\u00b2",
        "1-4",
        "??",
        "1..2..3",
    ],
)
def test_what_is_no_shape_is_refused(text):
    with pytest.raises(click.BadParameter, match="is no shape"):
        shapes(text)
