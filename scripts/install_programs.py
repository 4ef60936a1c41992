"""Installs the programs that the tests call into FOLDER/bin. It needs Debian 12, and no root."""

import asyncio
import os
import shlex
import shutil
import sys
from pathlib import Path

import playwright

from scripts import debian, install_servers

# g++ is of Debian 12's version, so that what it builds loads beside the machine's libstdc++.
_FROM_CONDA_FORGE = ["binutils", "curl", "git", "gxx 12.*", "jq", "openssl", "sqlite"]
# conda-forge has no Chromium or PgBouncer. Debian's cross compiler fits the aarch64 stand-in.
_FROM_DEBIAN = ["chromium", "fonts-dejavu-core", "g++-aarch64-linux-gnu", "libatomic1", "pgbouncer"]

_FONTS = """<fontconfig>
  <dir prefix="relative">usr/share/fonts</dir>
  <cachedir prefix="relative">var/cache/fontconfig</cachedir>
  <include prefix="relative">etc/fonts/conf.avail/57-dejavu-sans.conf</include>
  <include prefix="relative">etc/fonts/conf.avail/57-dejavu-sans-mono.conf</include>
</fontconfig>
"""


def install_from_debian(root: Path, programs: Path) -> None:
    # Only the machine's own C library fits its loader.
    debian.unpack(_FROM_DEBIAN, root, without=["libc6"])
    (root / "fonts.conf").write_text(_FONTS)
    libraries = [*root.glob("lib/*-linux-gnu"), *root.glob("usr/lib/*-linux-gnu")]
    libraries += root.glob("usr/lib/*-linux-gnu/pulseaudio")
    settings = [f"LD_LIBRARY_PATH={os.pathsep.join(map(str, libraries))}"]
    settings += [f"FONTCONFIG_FILE={root}/fonts.conf"]
    commands = {
        "chromium": [f"{root}/usr/lib/chromium/chromium"],
        "aarch64-linux-gnu-g++": [f"{root}/usr/bin/aarch64-linux-gnu-g++", f"--sysroot={root}"],
        "pgbouncer": [f"{root}/usr/sbin/pgbouncer"],
        # Playwright brings its own Node.js, but not the libatomic that it needs.
        "playwright-node": [str(Path(playwright.__file__).with_name("driver") / "node")],
    }
    for name, command in commands.items():
        line = shlex.join(["env", *settings, *command])
        (programs / name).write_text(f'#!/bin/sh\nexec {line} "$@"\n')
        (programs / name).chmod(0o755)


def install(folder: Path) -> None:
    debian.require_debian_12()
    shutil.rmtree(folder, ignore_errors=True)
    asyncio.run(install_servers.install(folder, _FROM_CONDA_FORGE))
    install_from_debian(folder / "debian", folder / "bin")


if __name__ == "__main__":
    install(Path(sys.argv[1]).resolve())
    os._exit(0)  # A thread of rattler's can abort the interpreter while that shuts down.
