"""A CUDA driver and compiler that run TVM's generated kernels on the CPU.

It shows that kernels compute the right values, and that memory is moved and launches are made as
CUDA demands. It says nothing of speed, of NVIDIA's own compiler, or of a real driver.
"""

import os
import re
import subprocess
from pathlib import Path

import tvm

_HERE = Path(__file__).parent
_TVM_CUDA = Path(tvm.__file__).with_name("lib") / "libtvm_runtime_cuda.so"


def emulated_gpu(folder):
    """The environment in which a new process finds it."""
    source = (_HERE / "driver.cc").read_text()
    symbols = subprocess.check_output(["nm", "--dynamic", "--undefined-only", _TVM_CUDA], text=True)
    for name in set(re.findall(r" U (cu\w+)", symbols)) - set(re.findall(r"\w+", source)):
        source += f'extern "C" int {name}() {{ fputs("No {name}", stderr); abort(); }}\n'
    (versions := folder / "versions").write_text("libcudart.so.13 { global: *; };")
    command = ["g++", "-O2", "-shared", "-fPIC", f"-Wl,--version-script={versions}", "-xc++", "-"]
    subprocess.run([*command, "-o", folder / "libcuda.so.1"], input=source.encode(), check=True)
    (folder / "libcudart.so.13").symlink_to("libcuda.so.1")
    (folder / "nvcc").symlink_to(_HERE / "nvcc")
    return {"LD_LIBRARY_PATH": str(folder), "PATH": f"{folder}:{os.environ['PATH']}"}
