"""Installs a stand-in for an aarch64 board into a folder, for the tests. It needs Debian 12.

FOLDER/python is Debian's arm64 Python under qemu, with what `tunery device` and `tunery.load`
import. Nothing outside the folder changes, and it needs no root.
"""

import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from scripts import debian

_CHECKOUT = Path(__file__).resolve().parents[1]
_WHEELS = ("apache-tvm-ffi", "click", "httpx", "numpy", "pydantic")


def install_wheels(site: Path) -> None:
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--target", site]
    install += ["--python-platform=aarch64-manylinux_2_28", "--compile-bytecode"]
    _run(*install, "--constraints", _CHECKOUT / "requirements.lock", *_WHEELS)
    _run(*install, "--no-deps", f"apache-tvm=={version('apache-tvm')}")
    (site / "tvm/lib/libtvm_compiler.so").unlink()  # A device needs only the runtime.


def install(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    root, site, qemu = folder / "root", folder / "site", folder / "qemu-aarch64"
    debian.unpack(["python3.11", "libstdc++6"], root, "arm64")
    _run(sys.executable, "-m", "compileall", "-q", root / "usr/lib/python3.11")
    with tempfile.TemporaryDirectory() as host:
        debian.unpack(["qemu-user-static"], Path(host))
        shutil.copy(Path(host, "usr/bin/qemu-aarch64-static"), qemu)
    install_wheels(site)
    path = f"PYTHONPATH={site}:" + ":".join(
        str(_CHECKOUT / name) for name in ("sdk", "common", "cli")
    )
    command = ["env", path, qemu, "-L", root, root / "usr/bin/python3.11", "-P"]
    (folder / "python").write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    (folder / "python").chmod(0o755)


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)


if __name__ == "__main__":
    install(Path(sys.argv[1]).resolve())
