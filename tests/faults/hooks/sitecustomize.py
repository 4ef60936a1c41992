"""Python runs this in each process of a rig. It holds a job at every gate that is closed."""

import os
import sys
import time
from pathlib import Path


def wait_at(name):
    gate = Path(os.environ["GATES"], name)
    if gate.exists():
        gate.with_suffix(".reached").write_text(str(os.getpid()))
    while gate.exists():
        time.sleep(0.02)


def put_gate(owner, method, name=None, after=False):
    original = getattr(owner, method)

    def gated(*arguments):
        if not after:
            wait_at(name)
        result = original(*arguments)
        if after:
            wait_at(name or f"in {arguments[-1]}")
        return result

    setattr(owner, method, gated)


if "tunery_worker.child" in sys.orig_argv:
    import gc

    from tunery_common.processes import end_with_parent

    end_with_parent()
    wait_at("in starting")
    gc.disable()
    from tunery_compiler.pipeline import _Stages
    from tunery_compiler.tuning.session import TuningSession
    from tunery_formats import confinement

    def grants(to, original=confinement._grants):
        return [*original(to), (Path(os.environ["GATES"]), confinement._OWN)]

    confinement._grants = grants
    put_gate(_Stages, "enter", after=True)
    put_gate(TuningSession, "_measure", "after a trial", after=True)  # It holds the cores there.
    if machine := os.environ.get("MACHINE"):
        put_gate(TuningSession, "_measure", f"{machine} has claims")
elif sys.orig_argv[-1] == "worker":
    from tunery_common import cores
    from tunery_storage.blobs import folder
    from tunery_storage.files import Files
    from tunery_storage.leases import Leases

    if machine := os.environ.get("MACHINE"):  # So that it need not have cores of its own.
        cores._machine = lambda: machine
    put_gate(Leases, "_claim", "in queued")
    put_gate(Files, "put", "after a file", after=True)
    put_gate(folder, "_flush", "in storing")
