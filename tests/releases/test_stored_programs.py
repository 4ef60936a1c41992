"""Today's runtime runs the VM programs that each release wrote."""

import numpy as np
import pytest

import tunery
from tests.releases.artifacts import FOLDER
from tests.tar_files import untar
from tunery_common.host_cpu import cpu_features


@pytest.mark.skipif("avx2" not in cpu_features(), reason="They are for x86-64 with AVX2.")
@pytest.mark.parametrize("case", ["filtered", "looping", "threaded"])
@pytest.mark.parametrize("archive", sorted(FOLDER.iterdir()), ids=lambda path: path.name)
def test_it_gives_the_outputs_that_were_stored_with_it(archive, case, tmp_path):
    folder = untar(archive, tmp_path) / case
    model, runs = tunery.load(folder / "out"), sorted(folder.glob("*.x.npz"))
    assert runs
    for path in runs * 2:
        outputs = model.run(dict(np.load(path)))
        expected = np.load(path.with_name(path.name.replace(".x", ".y")))
        assert list(outputs) == list(expected)
        for name, values in expected.items():
            np.testing.assert_allclose(outputs[name], values, 1e-4, 1e-5, strict=True)
