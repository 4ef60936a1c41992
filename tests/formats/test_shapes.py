import pytest

from tunery.documents import FixedTensor, JobRequest, Model, Samples, TensorSpec
from tunery.errors import InputError
from tunery_formats.shapes import resolve_shape_sets

MODEL = Model(
    id="m",
    format="onnx",
    inputs=[
        TensorSpec(name="ids", dtype="int64", shape=["batch", "length"]),
        TensorSpec(name="state", dtype="float32", shape=["batch", 8]),
    ],
    outputs=[],
)


def samples(dtype="int64", name="ids"):
    ids = FixedTensor(name=name, dtype=dtype, shape=[3, 5])
    return Samples(id="s", inputs=[ids, FixedTensor(name="state", dtype="float32", shape=[3, 8])])


def pinned(shapes, dtypes=None, given=None):
    sets = resolve_shape_sets(MODEL, JobRequest(model="m", shapes=shapes, dtypes=dtypes), given)
    return [[spec.shape for spec in inputs] for inputs in sets]


def test_a_named_dimension_is_given_once():
    assert pinned({"ids": [2, 7]}) == [[[2, 7], [2, 8]]]


def test_samples_fix_open_dimensions():
    assert pinned({}, given=samples()) == [[[3, 5], [3, 8]]]


def test_samples_fit_one_set_and_fill_what_the_others_leave_open():
    sets = [{"state": [1, 8]}, {"ids": [3, 5]}, {"ids": [1, 5]}]
    assert pinned(sets, given=samples()) == [[[1, 5], [1, 8]], [[3, 5], [3, 8]]]


@pytest.mark.parametrize(
    ("shapes", "dtypes", "given", "code", "words"),
    [
        ({"state": ["?", "?"]}, {}, None, "invalid_shape", "Shape [?, ?] does not fit"),
        ({"ids": ["?", "8.."]}, {}, samples(), "invalid_samples", "asks for [?, 8..]"),
        ({"idz": [1, 1]}, {}, None, "unknown_input", "'ids', 'state'"),
        ({"ids": [1]}, {}, None, "invalid_shape", "does not fit input 'ids'"),
        ({"ids": [1, 1], "state": [1, 9]}, {}, None, "invalid_shape", "float32[batch, 8]"),
        ({"ids": [1, 1]}, {"ids": "int32"}, None, "invalid_dtype", "is int64 in the model"),
        ({"ids": [1, 1]}, {}, samples(), "invalid_samples", "Make them agree"),
        ([{"ids": [1, 5]}, {"ids": [2, 5]}], {}, samples(), "invalid_samples", "Make them agree"),
        ({}, {}, samples(dtype="int32"), "invalid_samples", "is int32"),
        ({}, {}, samples(name="arr_0"), "invalid_samples", "'arr_0'"),
    ],
)
def test_a_request_that_does_not_fit_says_why(shapes, dtypes, given, code, words):
    with pytest.raises(InputError) as caught:
        pinned(shapes, dtypes, given)
    assert caught.value.code == code and words in caught.value.message
