"""Has real MXNet write test models with their outputs. It installs MXNet in `.tools` first."""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
ENVIRONMENT = ROOT / ".tools/mxnet"
PYTHON = ENVIRONMENT / "bin/python"

_SETTINGS = {"MXNET_SUBGRAPH_BACKEND": "NONE", "MXNET_STORAGE_FALLBACK_LOG_VERBOSE": "0"}


def uv(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)


def install(*arguments: str | Path) -> None:
    uv("pip", "install", "--python", PYTHON, "--no-deps", *arguments)


def older(requirement: str) -> dict[str, str]:
    """The settings under which this release is imported in place of the locked one."""
    install("--target", ENVIRONMENT / requirement, requirement)
    return {"PYTHONPATH": str(ENVIRONMENT / requirement)}


def write_cases(folder: Path, full: bool) -> None:
    uv("venv", "--python=3.11", "--allow-existing", ENVIRONMENT)
    install("-r", ROOT / "tests/oracle/requirements.lock")
    runs = [("zoo", {}), ("detectors", {}), ("bert", {}), ("bert", older("gluonnlp==0.9.2"))]
    if not full:
        # oneDNN lacks some forms of operators that MXNet's own code has.
        runs += [("operators", {"MXNET_MKLDNN_ENABLED": "0"}), ("models", {})]
        runs += [("classic", older("mxnet==0.11.0"))]
    for module, settings in runs:
        command = [str(PYTHON), "-Wignore", "-m", f"tests.oracle.{module}", str(folder)]
        environment = os.environ | _SETTINGS | settings
        subprocess.run(command + ["--full"] * full, cwd=ROOT, env=environment, check=True)


def pack(folder: Path, archive: Path) -> None:
    """With no dates or owners, so that the same cases give the same bytes."""
    with tarfile.open(archive, "w:xz") as packed:
        for path in sorted(folder.glob("*/*")):
            entry = tarfile.TarInfo(str(path.relative_to(folder)))
            entry.size = path.stat().st_size
            with path.open("rb") as file:
                packed.addfile(entry, file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("destination", type=Path, help="an archive or, with --full, a folder")
    parser.add_argument("--full", action="store_true", help="models at their real sizes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_cases(Path(folder), options.full)
        if options.full:
            shutil.copytree(folder, options.destination, dirs_exist_ok=True)
        else:
            pack(Path(folder), options.destination)


if __name__ == "__main__":
    main()
