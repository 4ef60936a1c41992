"""Open sizes on a device, with no device and on a GPU."""

import numpy as np
import pytest

from tests.compiling import Notebook, packed
from tests.devices import preset
from tests.graphs import assert_matches_onnxruntime
from tests.sized_models import BATCH, LENGTH, sized_source, text_model
from tunery import InputError
from tunery_common.cores import Cores
from tunery_common.settings import lock_dir
from tunery_compiler.building.manifest import read_manifest
from tunery_compiler.importing import import_source
from tunery_compiler.measuring.opening import open_executor

VERIFIED = [[1, 16], [1, 1], [3, 5], [3, 13], [1, 64], [0, 1], [1, 0]]


@pytest.fixture
def source(tmp_path):
    sizes = [BATCH, LENGTH]
    return sized_source(*text_model(tmp_path / "m.onnx"), ids=sizes, mask=sizes)


def test_a_device_runs_every_size_and_goes_on_after_a_refusal(source, lab, tmp_path):
    lab.device()
    manifest = read_manifest(packed(source, tmp_path / "out", Notebook(), lab.target()))
    assert [each["ids"] for each in manifest.verification.input_shapes] == VERIFIED
    assert manifest.speed.input_shapes == {"ids": [1, 16], "mask": [1, 16]}

    feeds = [dict.fromkeys(("ids", "mask"), np.ones((1, n), np.int64)) for n in (3, 65, 4)]
    with open_executor(lab.target(), Cores(lock_dir())) as executor:
        _, refusal, outputs = executor.execute(tmp_path / "out", feeds).answers
    assert isinstance(refusal, InputError) and refusal.message.startswith("Gather node")
    assert_matches_onnxruntime(outputs, source.model, feeds[2])


def test_with_no_device_the_host_checks_every_size(source, tmp_path):
    manifest = read_manifest(packed(source, tmp_path / "out", Notebook(), preset("graviton")))
    check = manifest.verification.host_check
    assert (check.status, [each["ids"] for each in check.input_shapes]) == ("passed", VERIFIED)
    assert manifest.speed.input_shapes is None


def test_a_gpu_needs_fixed_sizes(source):
    with pytest.raises(InputError, match=r"GPU target needs fixed sizes.*--shape ids=1,16"):
        import_source(source, preset("cuda-sm80"))
