"""Targets as a client of the service meets them."""

import json
import signal

import httpx
import numpy as np
import pytest

import tunery
from benchmarks.service import running_service
from tests.commands import tunery_command, wait_for
from tests.graphs import assert_matches_onnxruntime, small_cnn
from tunery import Client, InputError, JobRequest


def listed(service, name):
    targets = httpx.get(f"{service.url}/v1/targets", timeout=30).json()["targets"]
    return next(target for target in targets if target["name"] == name)


def test_a_job_waits_for_its_device_is_tuned_there_and_is_a_hit_without_it(lab, tmp_path):
    path, inputs = small_cnn(tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **inputs)
    device, settings = lab.device(), {"TUNERY_TARGETS": str(lab.targets_file())}
    with running_service(tmp_path / "home", settings) as service, Client(service.url) as client:

        def states():
            return {each["address"]: each["state"] for each in listed(service, "lab")["devices"]}

        def finished(**changes):
            return client.wait(client.submit(request.model_copy(update=changes)).id)

        address = str(device.address)
        request = JobRequest(model=client.upload_model(path).id, target="lab", tuning={"trials": 5})
        assert states() == {address: "free"} and listed(service, "lab")["runs_on"] == "devices"

        holder, job = lab.other_client(), client.submit(request)
        wait_for(lambda: client.job(job.id).stage == "waiting for a device")
        assert states() == {address: "busy"}
        holder.kill()
        job = client.wait(job.id)
        assert (job.state, job.target, job.tuning.trials) == ("succeeded", "lab", 5)
        assert (job.verification.status, job.verification.device) == ("passed", address)
        client.download(job.id, tmp_path / "out")
        assert_matches_onnxruntime(tunery.load(tmp_path / "out").run(inputs), path, inputs)

        again = finished(samples=client.upload_samples(tmp_path / "x.npz").id)
        assert (again.verification.inputs, again.verification.device) == ("samples", address)

        device.signal(signal.SIGSTOP)
        assert states() == {address: "gone"}
        device.kill()
        assert states() == {address: "gone"}
        assert finished().cache == "hit"
        assert finished(force=True).error.code == "no_device"


def test_targets_with_no_device_or_no_tracker_say_so(tmp_path, closed_port):
    path, _ = small_cnn(tmp_path / "m.onnx")
    file = tmp_path / "targets.toml"
    file.write_text(f'[targets.graviton]\ntracker = "127.0.0.1:{closed_port}"')
    home, settings = tmp_path / "home", {"TUNERY_TARGETS": str(file)}
    with running_service(home, settings) as service, Client(service.url) as client:
        assert f"127.0.0.1:{closed_port} does not" in listed(service, "graviton")["tracker_error"]
        assert listed(service, "raspberry-pi-4")["runs_on"] == "nothing"

        command = "compile", path, "-o", tmp_path / "out", "--server", service.url, "--target"
        built = tunery_command(home, *command, "raspberry-pi-4")
        assert "Verified  no: the target has no device" in built.stdout
        hit = json.loads(tunery_command(home, *command, "raspberry-pi-4", "--json").stdout)
        assert (hit["cache"], hit["threads"], hit["latency_ms"]) == ("hit", 4, None)
        assert hit["verification"]["status"] == "not_run"

        failed = tunery_command(home, *command, "graviton")
        assert failed.returncode == 1 and "tunery tracker" in failed.stderr

        model = client.upload_model(path).id
        for fields, words in [
            ({"precision": "float16"}, "float16 is for GPUs"),
            ({"target": "cuda-sm80", "threads": 2}, "takes no threads"),
            ({"target": "cuda-sm80", "tuning": {"tuner": "ga"}}, "tuned by 'metaschedule'"),
            ({"target": "raspberry-pi"}, "'raspberry-pi-4'"),
        ]:
            with pytest.raises(InputError, match=words):
                client.submit(JobRequest(model=model, **fields))


def test_tracker_and_device_listen_on_loopback_unless_told_otherwise(lab):
    assert lab.address.host == lab.device().address.host == "127.0.0.1"
