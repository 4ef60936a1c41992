import pickle

import pytest

from tunery.documents import FixedTensor, JobRequest, Model, OpenSize, Samples, TensorSpec
from tunery.errors import InputError, validated
from tunery_formats.shapes import resolve_shape_sets

TEXT = {"ids": ["batch", "length"], "mask": ["batch", "length"]}
UNNAMED = {"ids": [None, None], "mask": [None, None]}
IMAGE = {"x": [None, 3, None, None]}
SAMPLED = {"ids": [3, 5], "mask": [3, 5]}


def resolved(declared, sampled=None, **fields):
    def tensors(kind, shapes):
        return [
            kind(name=name, dtype="int64" if name.endswith(("ids", "mask")) else "float32", shape=s)
            for name, s in shapes.items()
        ]

    model = Model(id="m", format="onnx", inputs=tensors(TensorSpec, declared), outputs=[])
    samples = sampled and Samples(id="s", inputs=tensors(FixedTensor, sampled))
    return resolve_shape_sets(model, validated(JobRequest, {"model": "m", **fields}), samples)


def sizes(declared, sampled=None, **fields):
    """As in "batch,length=1..8 2,4" for two inputs, with a semicolon between sets."""
    sets = resolved(declared, sampled, **fields)
    return "; ".join(" ".join(",".join(map(str, i.shape)) for i in inputs) for inputs in sets)


def typical(declared, sampled=None, **fields):
    return [spec.typical_shape for spec in resolved(declared, sampled, **fields)[0]]


def test_what_a_model_leaves_open_stays_open():
    ((ids, mask),) = resolved(TEXT)
    expected = [OpenSize(name="batch", typical=1), OpenSize(name="length", typical=32)]
    assert ids.shape == mask.shape == expected
    assert sizes(IMAGE) == "x[0],3,x[2],x[3]"


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ([2, None], "2,length"),
        (["?", "4..64"], "batch,length=4..64"),
        (["..8", "4.."], "batch=0..8,length=4.."),
        (["..", "7..7"], "batch,7"),
    ],
)
def test_a_number_or_a_range_carries_to_the_inputs_with_its_name(shape, expected):
    assert sizes(TEXT, shapes={"ids": shape}) == f"{expected} {expected}"


def test_samples_fix_what_no_shape_mentions_unless_the_job_is_open():
    assert sizes(TEXT, SAMPLED) == "3,5 3,5"
    assert sizes(TEXT, SAMPLED, shapes={"ids": [3, "?"]}) == "3,length 3,length"
    assert sizes(UNNAMED, SAMPLED, shapes={"ids": [3, "?"]}) == "3,ids[1] 3,5"
    assert sizes(TEXT, SAMPLED, open=True) == "batch,length batch,length"
    assert typical(TEXT, SAMPLED, open=True) == [[3, 5], [3, 5]]


def test_sets_may_be_fixed_and_open():
    sets = [{"ids": [1, 8]}, {"ids": ["?", "..64"]}]
    assert sizes(TEXT, SAMPLED, shapes=sets) == "1,8 1,8; batch,length=0..64 batch,length=0..64"


@pytest.mark.parametrize("name", ["?", "??", "None", "-1", "*", " ", "unk", "dynamic", "b[0]"])
def test_a_placeholder_ties_nothing(name):
    assert sizes({"a": [name, 4], "b": [name, 4]}) == "a[0],4 b[0],4"


def test_a_placeholder_still_carries_a_number_past_the_samples_of_another_set():
    sets = [{"a": [1]}, {"a": [3]}]
    assert sizes({"a": ["?"], "b": ["?"]}, {"a": [3], "b": [3]}, shapes=sets) == "1 1; 3 3"


def test_a_name_that_is_shown_to_differ_ties_nothing():
    apart = "batch,ids[1] batch,mask[1]"
    assert sizes(TEXT, {"ids": [3, 5], "mask": [3, 6]}, open=True) == apart
    ranges = {"ids": ["?", "1..8"], "mask": ["?", "1..9"]}
    assert sizes(TEXT, shapes=ranges) == "batch,ids[1]=1..8 batch,mask[1]=1..9"
    assert sizes(TEXT, shapes={"ids": ["?", 8], "mask": ["?", "?"]}) == "batch,8 batch,mask[1]"


def test_a_repeated_name_ties_only_a_square_mask():
    assert sizes({"x": ["n", 3, "size", "size"]}) == "n,3,x[2],x[3]"
    assert sizes({"x": ["d", 3, "d", "d"], "y": ["d"]}) == "x[0],3,x[2],x[3] y[0]"
    assert sizes({"ids": ["n", "t"], "mask": ["n", 1, "t", "t"]}) == "n,t n,1,t,t"


@pytest.mark.parametrize(
    ("total", "past"), [("total_length", "past_length"), (None, None), ("length", "length")]
)
def test_a_decoders_mask_covers_its_cache_and_its_new_tokens(total, past):
    declared = {
        "ids": ["n", "length"],
        "attention_mask": ["n", total],
        "past.0.key": ["n", 2, past, 8],
    }
    assert typical(declared) == [[1, 32], [1, 48], [1, 2, 16, 8]]


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        (UNNAMED, [[1, 32], [1, 32]]),
        (IMAGE, [[1, 3, 224, 224]]),
        ({"x": [None] * 4}, [[1, 3, 224, 224]]),
        ({"x": ["unk__1", "unk__2", "unk__3", 3]}, [[1, 224, 224, 3]]),
        ({"x": ["batch_size", "num_channels", "height", "width"]}, [[1, 3, 224, 224]]),
        ({"x": [None, 1, None, None, None]}, [[1, 1, 32, 32, 32]]),
        ({"x": ["seq_len", "batch", 8]}, [[32, 1, 8]]),
        ({"x": [None]}, [[32]]),
        ({"x": ["k", "k"]}, [[32, 32]]),
        ({"input_values": ["n", "length"], "mask": ["n", "length"]}, [[1, 16000], [1, 16000]]),
        ({"x": [None, None], "state": [2, None, 8]}, [[1, 512], [2, 1, 8]]),
    ],
)
def test_typical_sizes_follow_from_names_and_positions(declared, expected):
    assert typical(declared) == expected


def test_typical_sizes_keep_to_the_ranges_and_to_each_other():
    assert typical(IMAGE, shapes={"x": ["2..", 3, "..100", "300.."]}) == [[2, 3, 96, 320]]
    assert typical(IMAGE, shapes={"x": ["?", 3, 48, "5..9"]}) == [[1, 3, 48, 9]]
    assert typical(UNNAMED, shapes={"mask": [4, "64..128"]}) == [[4, 64], [4, 64]]


def test_only_an_unknown_rank_needs_a_shape():
    assert sizes({"x": None}, shapes={"x": ["?", 3]}) == "x[0],3"
    assert sizes({"x": None}, {"x": [2, 3]}, open=True) == "x[0],x[1]"
    with pytest.raises(InputError, match="--shape x=") as caught:
        resolved({"x": None})
    assert pickle.loads(pickle.dumps(caught.value)).code == "shape_required"


@pytest.mark.parametrize("size", [0, -1, 2**31, 1.5, True, "3", "n", "8..4", "..0", "1-4", [1, 4]])
def test_a_bad_size_is_named_once(size):
    with pytest.raises(InputError, match=r"^shapes\.ids\.1: [^;]*$"):
        resolved(TEXT, shapes={"ids": [1, size]})
