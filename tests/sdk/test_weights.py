import numpy as np
import pytest
import tvm

from tunery.runtime.weights import load_weights


@pytest.mark.parametrize("count", [0, 1, 40])
def test_it_reads_what_tvm_writes(count, tmp_path):
    random, arrays = np.random.default_rng(count), {}
    for number in range(count):
        shape = random.choice([1, 3, 70], random.integers(4))
        dtype = random.choice(["float32", "float32", "float16", "int64", "bool"])
        arrays[f"wé{number}"] = np.asarray(random.integers(0, 3, shape)).astype(dtype)
    tensors = {name: tvm.runtime.tensor(array) for name, array in arrays.items()}
    tvm.runtime.save_param_dict_to_file(tensors, str(tmp_path / "model.params"))

    loaded = load_weights(tmp_path / "model.params")

    assert loaded.keys() == arrays.keys()
    for name, tensor in loaded.items():
        np.testing.assert_array_equal(np.from_dlpack(tensor), arrays[name], strict=True)
        assert tensor.data_ptr() % 64 == 0
