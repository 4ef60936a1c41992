"""Installs conda-forge's MinIO server into a folder, for the S3 tests. It needs no conda."""

import asyncio
import sys

import rattler


async def install(folder: str) -> None:
    virtual = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], ["minio-server"], virtual_packages=virtual)
    await rattler.install(packages, folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1]))
