"""One job on one thread, timed from its upload to its end."""

import time
from collections.abc import Sequence
from pathlib import Path

from tunery import Client, JobRequest


def run_timed_job(
    client: Client, files: Sequence[Path], shape: Sequence[int], out: Path, force: bool = False
) -> None:
    """`shape` is that of the model's only input. The printed line has the name of `out`."""
    start, upload = time.perf_counter(), client.upload_model(*files)
    (image,) = upload.inputs
    request = JobRequest(model=upload.id, shapes={image.name: list(shape)}, threads=1, force=force)
    job = client.wait(client.submit(request).id)
    print(f"{out.name:<24}{time.perf_counter() - start:6.1f} s  {job.tuning}")
    client.download(job.id, out)
