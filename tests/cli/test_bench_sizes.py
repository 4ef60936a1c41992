"""`tunery bench` with open sizes."""

from tests.compiling import unverified_source
from tests.graphs import small_cnn
from tests.sized_models import BATCH, LENGTH, sized_source, text_model
from tunery.arrays import write_npz


def test_it_races_at_the_typical_sizes_or_at_those_given(command, tmp_path):
    (path, inputs), sizes = text_model(tmp_path / "m.onnx"), [BATCH, LENGTH]
    unverified_source(sized_source(path, inputs, ids=sizes, mask=sizes), tmp_path / "out")
    write_npz(tmp_path / "x.npz", inputs)

    def bench(*more, model=path):
        return command("bench", "out", model, "--duration=0", *more)

    for more, shape in [([], [1, 16]), (["--shape=ids=3,7"], [3, 7]), (["x.npz"], [2, 5])]:
        assert bench("--json", *more)[1]["input_shapes"] == {"ids": shape, "mask": shape}
    assert "Inputs        ids 1x16, mask 1x16" in bench()[1]
    for more, words in [
        (["--shape=ids=1,7", "--shape=mask=1,8"], "disagree on 'length'"),
        (["--shape=ids=7"], "must be int64[batch, length]"),
        (["--shape=ids=1,?"], "whole numbers"),
        (["--shape=1,7"], "Say which is meant"),
        (["--shape=ids=1,7", "x.npz"], "Leave out --shape"),
    ]:
        status, _, said = bench(*more)
        assert status == 2 and words in said
    assert "not of this model" in bench(model=small_cnn(tmp_path / "other.onnx")[0])[2]
