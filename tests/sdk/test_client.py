"""The client against the real API, behind a proxy that can fail."""

import io
import pickle
import socket
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from werkzeug import Request, Response

import tunery
from tests.api.calls import client_of
from tests.graphs import Graph
from tests.loopback import serving
from tests.stored import HARDWARE, add_model, overwrite, succeeded_job
from tests.uploads import zipped
from tunery import Client, JobRequest
from tunery.client import connection
from tunery.digests import FileDigest
from tunery.documents import JobError, NamedDigest, PageRequest


class Proxy:
    def __init__(self, application):
        self._application, self._faults, self.seen = application, [], []

    def fail(self, path, *faults):
        """Each fault takes the place of one answer to a request whose path holds that."""
        self._faults += [(path, fault) for fault in faults]

    def __call__(self, environ, start_response):
        request = Request(environ)
        self.seen.append(request)
        answer = Response.from_app(self._application, environ, buffered=True)
        if due := next((each for each in self._faults if each[0] in request.path), None):
            self._faults.remove(due)
            answer = due[1](environ, answer)
        return answer(environ, start_response)

    def count(self, path):
        return sum(request.path.endswith(path) for request in self.seen)


def lost(environ, answer):
    environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
    return answer


def status(code, **headers):
    return lambda *_: Response("<h1>The proxy's own page</h1>", code, headers)


def changed(_environ, answer):
    return Response(answer.data[::-1], answer.status)


def cut_off(_environ, answer):
    answer.response = [answer.data[:2]]
    return answer


PASSING = [lost, *map(status, (408, 429, 500, 502, 503, 504))]


@pytest.fixture
def proxy(store, monkeypatch):
    monkeypatch.setattr(connection, "_FIRST_PAUSE_S", 0.001)
    proxy = Proxy(client_of(store).application)
    with serving(proxy) as proxy.url:
        yield proxy


@pytest.fixture
def client(store, proxy):
    with Client(proxy.url, token=store.tokens.create("p", "writer")[1]) as client:
        yield client


@pytest.fixture
def files(tmp_path):
    graph = Graph()
    model = graph.model(graph.MatMul(graph.input("x", [2, 30]), graph.weights(30, 20)))
    onnx.save(model, tmp_path / "whole.onnx")
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    (tmp_path / "m.zip").write_bytes(zipped({"a/net.onnx": (tmp_path / "whole.onnx").read_bytes()}))
    return lambda names: [tmp_path / name for name in names.split()]


@pytest.mark.parametrize("names", ["whole.onnx", "m.onnx m.data", "m.zip"])
def test_files_that_the_project_has_are_not_sent_again(names, files, client, proxy, store):
    sent = []
    model = client.upload_model(*files(names), on_progress=lambda *sizes: sent.append(sizes))
    assert sent[-1] == (size := sum(file.stat().st_size for file in files(names)), size)

    assert client.upload_model(*files(names)[::-1]) == model and proxy.count("/models") == 1

    for blob in store.models.get("p", model.id).files.values():
        overwrite(store, blob, b"damaged")
    assert client.upload_model(*files(names)) == model and proxy.count("/models") == 2
    assert store.files.are_sound(store.models.get("p", model.id).files.values())


def test_a_digest_finds_nothing_that_is_deleted_renamed_or_another_projects(
    files, client, proxy, store
):
    main, data = files("m.onnx m.data")
    model = client.upload_model(main, data)
    with Client(proxy.url, token=store.tokens.create("other", "writer")[1]) as other:
        other.upload_model(main, data)
    client.delete_model(model.id)
    assert client.upload_model(main, data) == model and proxy.count("/models") == 3
    with pytest.raises(tunery.InputError, match=r"keeps its weights in 'm\.data'"):
        client.upload_model(main, data.rename(data.with_name("other.data")))


@pytest.mark.parametrize("fault", PASSING)
def test_a_request_whose_answer_is_lost_takes_effect_once(fault, client, proxy, store):
    add_model(store)
    proxy.fail("/jobs", fault, fault)
    job = client.submit(JobRequest(model="m"))
    assert [each.id for each in client.jobs()] == [job.id]

    proxy.fail("/cancel", fault)
    assert client.cancel(job.id).state == "cancelled"
    proxy.fail(job.id, fault)
    client.delete_job(job.id)
    proxy.fail("/export", fault)
    client.export_records(lines := io.BytesIO())
    assert list(client.jobs()) == [] and lines.getvalue() == b""


def test_an_upload_is_sent_again_from_its_start(files, client, proxy):
    proxy.fail("/models", lambda _, answer: answer, lost)  # The first is the look-up's.
    assert client.upload_model(*files("whole.onnx")).name == "whole.onnx"
    assert proxy.count("/models") == 2


def test_it_waits_as_it_is_asked_and_gives_up_when_its_patience_ends(client, proxy):
    proxy.fail("/readyz", status(503, **{"Retry-After": "1"}))
    start = time.monotonic()
    client.check_ready()
    assert time.monotonic() - start >= 1

    proxy.fail("/readyz", *[status(502)] * 100)
    with (
        Client(proxy.url, retry_s=0.05) as hasty,
        pytest.raises(tunery.UnavailableError, match="502"),
    ):
        hasty.check_ready()


def test_each_refusal_has_its_type_and_is_not_repeated(client, proxy, store):
    job, build = succeeded_job(store, b"code")
    overwrite(store, build.files["model.so"], b"worse")
    reader = Client(proxy.url, token=store.tokens.create("p", "reader")[1])
    refusals = {
        "token_required": (tunery.AccessError, lambda: Client(proxy.url).job(job)),
        "forbidden": (tunery.AccessError, lambda: reader.cancel(job)),
        "job_not_found": (tunery.NotFoundError, lambda: client.delete_job("none")),
        "job_finished": (tunery.ConflictError, lambda: client.cancel(job)),
        "blob_damaged": (tunery.DamagedError, lambda: client.artifacts(job)),
        "unknown_target": (
            tunery.InputError,
            lambda: client.submit(JobRequest(model="m", target="x")),
        ),
    }
    for code, (kind, call) in refusals.items():
        with pytest.raises(kind) as raised:
            call()
        assert (type(raised.value), raised.value.code) == (kind, code)
    assert len(proxy.seen) == len(refusals)


@pytest.mark.parametrize("fault", [lost, cut_off, changed, status(403), status(503)])
def test_a_download_outlasts_a_fault_and_never_shows_the_token(
    fault, client, proxy, store, tmp_path
):
    job, _ = succeeded_job(store, b"code")
    proxy.fail("/blobs/", fault)
    client.download(job, tmp_path / "out")
    assert (tmp_path / "out/model.so").read_bytes() == b"code"
    assert [r.authorization for r in proxy.seen if "/blobs/" in r.path] == [None, None]


def test_a_download_resumes_for_as_long_as_it_gets_further(proxy, store, tmp_path):
    job, _ = succeeded_job(store, content := b"0123456789")

    def slowly_cut_off(environ, answer):
        time.sleep(0.05)
        return cut_off(environ, answer)

    proxy.fail("/blobs/", slowly_cut_off, status(403), *[slowly_cut_off] * 3)
    with Client(proxy.url, token=store.tokens.create("p", "reader")[1], retry_s=0.1) as hasty:
        hasty.download(job, tmp_path / "out")
    assert (tmp_path / "out/model.so").read_bytes() == content
    ranges = [request.headers.get("Range") for request in proxy.seen if "/blobs/" in request.path]
    assert ranges == [None, *(f"bytes={start}-" for start in (2, 2, 4, 6, 8))]


@pytest.mark.parametrize("second", [lambda *_: Response(b"0123456789"), changed])
def test_a_download_starts_again_if_a_range_is_ignored_or_wrong(
    second, client, proxy, store, tmp_path
):
    job, _ = succeeded_job(store, content := b"0123456789")
    proxy.fail("/blobs/", cut_off, second)
    client.download(job, tmp_path / "out")
    assert (tmp_path / "out/model.so").read_bytes() == content


def test_a_killed_download_leaves_nothing(proxy, store, tmp_path):
    job, _ = succeeded_job(store, b"code")
    (folder := tmp_path / "deployed").mkdir()
    script = f"""import os, tunery
client = tunery.Client({proxy.url!r}, token={store.tokens.create("p", "reader")[1]!r})
client.download({job!r}, "models/out", on_progress=lambda *_: os.kill(os.getpid(), 9))"""
    assert subprocess.run([sys.executable, "-c", script], cwd=folder).returncode == -9
    assert list(folder.iterdir()) == []


def test_a_download_that_stays_wrong_changes_nothing(client, proxy, store, tmp_path):
    (folder := tmp_path / "deployed").mkdir()
    client.download(succeeded_job(store, b"old code")[0], folder / "out")
    job, before = succeeded_job(store, b"code")[0], sorted(folder.rglob("*"))
    for name in ("out", "new"):
        proxy.fail("/blobs/", changed, changed)
        with pytest.raises(tunery.DamagedError, match=r"model\.so does not match"):
            client.download(job, folder / name)
    assert sorted(folder.rglob("*")) == before
    assert (folder / "out/model.so").read_bytes() == b"old code"
    with pytest.raises(tunery.NotFoundError, match=r"It has 'model\.so'"):
        client.download(job, folder, only=["bundle.tar.gz"])


def test_compile_raises_errors_that_carry_the_job_even_to_another_process(files, client, store):
    def fail(job):
        if lease := store.leases.claim(job.id, HARDWARE):
            lease.fail(JobError(code="unsupported_operator", message="No Foo.", fault="input"))

    endings = {
        "wait_timeout": {"timeout_s": 0},
        "cancelled": {"on_progress": lambda job: client.cancel(job.id)},
        "unsupported_operator": {"on_progress": fail},
    }
    for code, options in endings.items():
        with pytest.raises((tunery.JobFailedError, tunery.WaitTimeoutError)) as raised:
            client.compile(*files("whole.onnx"), output=files("out")[0], **options)
        error = pickle.loads(pickle.dumps(raised.value))
        assert (error.code, str(error), error.job) == (code, raised.value.message, raised.value.job)
    assert not files("out")[0].exists()


def test_a_download_replaces_its_own_files_and_fetches_nothing_past_the_users(
    client, proxy, store, tmp_path
):
    first, second = (succeeded_job(store, code)[0] for code in (b"one", b"two"))
    client.download(first, out := tmp_path / "out", only=["model.so"])
    client.download(second, out, only=["model.so"])
    assert (out / "model.so").read_bytes() == b"two"

    def put_in_its_place(*_):
        (out / "model.so").write_bytes(b"own")

    for on_progress in (put_in_its_place, pytest.fail):  # During the transfer, and before it.
        with pytest.raises(tunery.ConflictError, match=rf"out/model\.so.*from job {first}"):
            client.download(first, out, on_progress=on_progress)
        assert (out / "model.so").read_bytes() == b"own" and len(list(out.iterdir())) == 2


def test_a_promotion_and_a_rollback_happen_once_though_their_answers_are_lost(
    client, proxy, store, tmp_path
):
    jobs = [succeeded_job(store, b"code%d" % n)[0] for n in range(3)]
    proxy.fail("/promote", lost)
    proxy.fail("/rollback", lost)

    assert [client.promote("fraud", job).version for job in jobs] == [1, 2, 3]
    assert client.rollback("fraud").version == 2

    assert [move.version for move in client.release_history("fraud")] == [2, 3, 2, 1]
    assert list(client.releases()) == [client.release("fraud")]
    for name, content in {"fraud": b"code1", "fraud@3": b"code2"}.items():
        client.download(name, tmp_path / "out", only=["model.so"], target="host")
        assert (tmp_path / "out/model.so").read_bytes() == content
    with pytest.raises(tunery.GateError, match=r"may be 0\.5 ms") as raised:
        client.promote("fraud", jobs[0], gates=tunery.Gates(max_latency_ms=0.5))
    assert raised.value.job.id == jobs[0]


def test_compile_names_its_own_file_though_another_upload_comes_between(
    files, client, proxy, store, tmp_path
):
    model = client.upload_model(*files("whole.onnx"))
    proxy.fail("/lookup", lambda _, answer: store.models.add_name("p", model, "theirs") and answer)
    with pytest.raises(tunery.WaitTimeoutError) as raised:
        client.compile((tmp_path / "whole.onnx").rename(tmp_path / "ours.onnx"), timeout_s=0)
    assert raised.value.job.model_name == "ours.onnx"


def test_compile_sends_nothing_if_a_file_is_in_the_way(files, client, proxy, tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(tunery.ConflictError, match=r"manifest\.json") as raised:
        client.compile(*files("whole.onnx"), output=tmp_path)
    assert raised.value.code == "file_in_the_way" and proxy.seen == []


def test_an_npz_with_the_model_is_compiles_samples_and_an_upload_refuses_it(
    files, client, store, tmp_path
):
    for name in ("x.npz", "y.npz"):
        np.savez(tmp_path / name, x=np.ones((2, 30), np.float32))
    np.save(tmp_path / "x.npy", np.ones(3))
    (tmp_path / "bad.NPZ").write_text("no zip")

    with pytest.raises(tunery.WaitTimeoutError) as raised:
        client.compile(*files("x.npz m.onnx m.data"), timeout_s=0)
    job = store.jobs.get("p", raised.value.job.id)
    assert store.samples.get("p", job.request.samples).document.inputs[0].shape == [2, 30]

    # The release before this one remembered such uploads.
    both = files("x.npz m.onnx m.data")
    digests = [NamedDigest(name=f.name, sha256=FileDigest.of(f).sha256) for f in both]
    store.fingerprints.add("p", digests, job.request.model)
    for call, names, words in [
        (client.upload_model, "x.npz m.onnx m.data", "does not use the arrays in 'x.npz'"),
        (client.upload_model, "m.zip x.npy", "does not use the arrays in 'x.npy'"),
        (client.upload_model, "x.npz", "Add the model's files"),
        (client.compile, "whole.onnx bad.NPZ", "does not use the arrays in 'bad.NPZ'"),
        (client.compile, "whole.onnx x.npz y.npz", "which of 'x.npz', 'y.npz'"),
    ]:
        with pytest.raises(tunery.InputError, match=words):
            call(*files(names))
    assert [model.id for model in store.models.page("p", PageRequest())[0]] == [job.request.model]


def test_external_data_may_be_called_npz(files, client, tmp_path):
    model = onnx.load(tmp_path / "whole.onnx")
    onnx.save(model, tmp_path / "w.onnx", save_as_external_data=True, location="w.npz")
    with pytest.raises(tunery.WaitTimeoutError):
        client.compile(*files("w.onnx w.npz"), timeout_s=0)


def test_the_client_imports_no_compiler_no_numpy_and_nothing_of_unix():
    blocked = "tvm", "tvm_ffi", "numpy", "onnx", "fcntl", "resource"
    script = f"import sys; sys.modules.update(dict.fromkeys({blocked})); import tunery\n"
    script += "tunery.Client('http://127.0.0.1'), tunery.Gates(), tunery.JobRequest(model='m')"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert all(getattr(tunery, name) for name in tunery.__all__)
