"""The additions in `architecture.md`, applied to a copy of the compiler and tried there."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.documents import example
from tests.repository import CHECKOUT

ADDITIONS = [
    (example("architecture.md#adding-a-kernel"), example("architecture.md#adding-a-kernel", 2)),
    (
        example("architecture.md#adding-a-microkernel"),
        example("architecture.md#adding-a-microkernel", 2),
    ),
    (example("architecture.md#adding-a-pass"), example("architecture.md#adding-a-pass", 2)),
    (example("architecture.md#adding-a-tuner"), example("architecture.md#adding-a-tuner", 2)),
    (
        example("architecture.md#adding-an-operator"),
        example("architecture.md#adding-an-operator", 2),
    ),
]


def add(package, source, diff):
    """A diff is a file's name, perhaps an import, one line of the file, and one to follow it."""
    heading, _, code = source.partition("\n")
    with (package / heading.removeprefix("# ")).open("x") as file:
        file.write(code)
    name, *imports, old, new = (line[1:] + "\n" for line in diff.splitlines())
    listing = package / name.removeprefix("-- ").strip()
    text = listing.read_text()
    assert text.count(f"\n{old}") == 1 and len(imports) <= 1
    text = text.replace(f"\n{old}", f"\n{old}{new}")
    listing.write_text(text.replace("\nfrom ", "".join(["\n", *imports, "from "]), 1))


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """The folder that holds the copy, with its entry points as an installation would write them."""
    root = tmp_path_factory.mktemp("checkout")
    package = shutil.copytree(
        CHECKOUT / "compiler/tunery_compiler", root / "compiler/tunery_compiler"
    )
    shutil.copy(CHECKOUT / "pyproject.toml", root)
    for source, diff in ADDITIONS:
        add(package, source, diff)
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    tuners = (
        f"{name} = {value}" for name, value in project["entry-points"]["tunery.tuners"].items()
    )
    (about := package.with_name("extended-1.dist-info")).mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: extended\nVersion: 1\n")
    (about / "entry_points.txt").write_text("\n".join(["[tunery.tuners]", *tuners]))
    return package.parent


def test_each_addition_works_with_its_one_file_and_one_line(extended, tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}", "-pno:cacheprovider"]
    done = subprocess.run(
        [*command, "tests/manual/with_the_additions.py"],
        cwd=CHECKOUT,
        env=os.environ | {"PYTHONPATH": str(extended)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "5 passed" in done.stdout, done.stdout + done.stderr
