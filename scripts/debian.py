"""Unpacks Debian's packages into a folder. Nothing outside it changes, and it needs no root."""

import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path


def require_debian_12() -> None:
    """The packages come from the machine's own sources, and must fit its C library."""
    release = platform.freedesktop_os_release()
    if (release["ID"], release.get("VERSION_ID")) != ("debian", "12"):
        sys.exit(
            "The tests take Chromium, qemu and an arm64 Python from the packages of Debian 12, "
            f"but this is {release['PRETTY_NAME']}. Run them in a container of Debian 12."
        )


def unpack(
    packages: Sequence[str], root: Path, architecture: str = "", without: Sequence[str] = ()
) -> None:
    """With all that they depend on, installed or not. The default architecture is the machine's."""
    require_debian_12()
    own = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    with tempfile.TemporaryDirectory() as name:
        state = Path(name)
        for folder in ("lists/partial", "archives/partial"):
            (state / folder).mkdir(parents=True)
        (state / "status").touch()
        settings = {
            "Acquire::Retries": 3,
            "APT::Architecture": architecture or own,
            "APT::Architectures": architecture or own,
            "APT::Sandbox::User": "root",
            "Debug::NoLocking": "true",
            "Dir::Cache": state,
            "Dir::State::Lists": state / "lists",
            "Dir::State::status": state / "status",
        }
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
        download = ["install", "--download-only", "--no-install-recommends", *packages]
        for step in (["update"], download):
            if subprocess.run([*apt, *step]).returncode:
                sys.exit(f"apt-get could not download {', '.join(packages)}. Its reason is above.")
        root.mkdir(parents=True, exist_ok=True)
        for package in state.glob("archives/*.deb"):
            if package.name.partition("_")[0] not in without:
                subprocess.run(["dpkg", "-x", package, root], check=True)
