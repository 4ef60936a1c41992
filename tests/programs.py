"""The programs that tests call. `make test` installs them, and else the machine's own serve."""

import os
import shutil
from pathlib import Path

import pytest

INSTALLED = Path(__file__).parents[1] / ".tools/programs/bin"


def use_installed():
    os.environ["PATH"] = f"{INSTALLED}{os.pathsep}{os.environ['PATH']}"
    if node := shutil.which("playwright-node"):
        os.environ["PLAYWRIGHT_NODEJS_PATH"] = node


def needs(name):
    """A mark that skips only before `make test` has installed the programs, so never under it."""
    is_missing = not INSTALLED.exists() and not shutil.which(name)
    return pytest.mark.skipif(is_missing, reason=f"There is no {name}: `make test` installs it.")


def bare_path(folder, *names):
    """A PATH of the system's own folders and these programs, and so with no Tunery."""
    folder.mkdir(exist_ok=True)
    for name in names:
        found = shutil.which(name)
        assert found, f"There is no {name}: `make test` installs it."
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(found)
    return f"{folder}{os.pathsep}{os.defpath}"
