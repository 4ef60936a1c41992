"""Quantises a model with NNCF, in the environment that `make bench-precision` gives that.

It takes the ONNX file, a folder of .npz inputs, the .xml to write, and perhaps "transformer".
"""

import os
import sys
from pathlib import Path

import numpy as np


def main(model: str, calibration: str, result: str, kind: str | None = None) -> None:
    # Else both report usage to their makers.
    os.environ.update(CI="true", NNCF_CI="1", OPENVINO_TELEMETRY_OPTOUT="1")
    import nncf
    import openvino

    inputs = [dict(np.load(file)) for file in sorted(Path(calibration).glob("*.npz"))]
    network = openvino.Core().read_model(model)
    network.reshape({name: list(array.shape) for name, array in inputs[0].items()})
    model_type = nncf.ModelType(kind) if kind else None
    quantised = nncf.quantize(
        network, nncf.Dataset(inputs), subset_size=len(inputs), model_type=model_type
    )
    openvino.save_model(quantised, result, compress_to_fp16=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
