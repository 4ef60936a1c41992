"""Shows how the time of a build grows with a model's layers."""

import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.models.transformers import encoder
from benchmarks.models.writer import INPUT, Writer
from benchmarks.service import environment_for
from tunery_common.processes import module_command

_WIDTH = 128


def main() -> None:
    print("Transformer layers, and seconds for `tunery compile --trials 0`")
    for layers in (3, 30, 300):
        with tempfile.TemporaryDirectory(prefix="tunery-benchmark-") as scratch:
            folder, net = Path(scratch), Writer()
            result = encoder(net, INPUT, layers, _WIDTH, 1e-5)
            model = net.save(result, (1, 32, _WIDTH), folder / "model.onnx")
            options = ["-o", str(folder / "out"), "--trials=0"]
            command = module_command("tunery_cli", "compile", str(model.path), *options)
            start = time.perf_counter()
            subprocess.run(command, env=environment_for(folder), check=True, capture_output=True)
            print(f"{layers:>5} {time.perf_counter() - start:6.1f}")


if __name__ == "__main__":
    main()
