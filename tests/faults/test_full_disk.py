"""The embedded service on a small disk of its own, which a test fills to the last byte."""

import contextlib
import subprocess
import time
from pathlib import Path

import pytest

from tests.commands import wait_for
from tests.faults.rig import LEASE_S, Rig
from tunery import TuneryError

NAMESPACE = ["unshare", "--map-root-user", "--mount"]
MOUNT = 'mount -t tmpfs -o size=64m tunery "$TUNERY_HOME" && exec "$@"'


class SmallRig(Rig):
    @property
    def home(self):
        return Path(f"/proc/{self.service.process.pid}/root{super().home}")

    def builds_of(self, job_id):
        """SQLite would resolve the path to the folder beneath the mount."""
        return len(self.events(job_id=job_id, event="job succeeded"))


@contextlib.contextmanager
def filled(home):
    with contextlib.suppress(OSError), (home / "filler").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(2**20))
    yield
    (home / "filler").unlink()


def test_a_job_sits_out_a_full_disk_and_no_kernel_is_blamed(tmp_path):
    if subprocess.run([*NAMESPACE, "true"]).returncode:
        pytest.skip("This system lets no user mount a disk.")
    gates = ["after a trial", "in building", "in storing"]
    with SmallRig(tmp_path) as rig:
        rig.serve(wrapper=[*NAMESPACE, "sh", "-c", MOUNT, "sh"])
        rig.close_gates(*gates)
        job, measured = rig.submit(trials=3), set()
        for gate in gates:
            rig.reach(gate)
            measured |= rig.records()
            with filled(rig.home):
                rig.open_gate(gate)
                with pytest.raises(TuneryError) as refused:
                    rig.client.upload_model(rig.model)
                assert refused.value.code == "disk_full" and rig.get("/readyz").status_code == 503
                time.sleep(LEASE_S / 2)
                assert not rig.client.job(job).finished

        rig.assert_has_recovered(job, measured)
        assert [each.failed for each in rig.client.list_records(operator="dense")] == [0]
        wait_for(lambda: rig.get("/readyz").status_code == 200)
