"""Installs the servers of a deployment into a folder, from conda-forge and with no conda."""

import asyncio
import sys
from pathlib import Path

import rattler

PACKAGES = ["docker-compose", "minio-server", "postgresql", "redis-server"]


async def install(folder: Path) -> None:
    virtual = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], PACKAGES, virtual_packages=virtual)
    await rattler.install(packages, folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(Path(sys.argv[1]).resolve()))  # Programs have it written into them.
