"""Installs the servers of a deployment, from conda-forge and with no conda: FOLDER [PACKAGE...]."""

import asyncio
import os
import sys
from pathlib import Path

import rattler

PACKAGES = ["docker-compose", "minio-server", "nginx", "postgresql", "redis-server"]


async def install(folder: Path, names: list[str]) -> None:
    virtual = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], names, virtual_packages=virtual)
    await rattler.install(packages, folder, show_progress=False)


if __name__ == "__main__":
    prefix = Path(sys.argv[1]).resolve()  # Programs have it written into them.
    asyncio.run(install(prefix, sys.argv[2:] or PACKAGES))
    os._exit(0)  # A thread of rattler's can abort the interpreter while that shuts down.
