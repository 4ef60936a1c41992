"""One attempt at one job: fetch its files, have the child compile them, and publish."""

import contextlib
import logging
import shutil
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from tunery import plugins
from tunery.digests import FileDigest
from tunery.errors import TuneryError, UnavailableError, last_line
from tunery.gpus import detect_gpu
from tunery.hardware import detect_hardware
from tunery.manifest import MANIFEST, Manifest
from tunery.records import Lookup
from tunery.settings import Settings
from tunery.targets import NamedTarget, check_tools
from tunery.types import JobError
from tunery.versions import compiler_version
from tunery_formats.uploads import MAIN_FILE, PARAMS_FILE, SYMBOL_FILE
from tunery_storage.builds import Build, Hit, build_key
from tunery_storage.leases import Lease, LeaseLost
from tunery_storage.store import Store
from tunery_storage.uploads import PIN_FILE, SAMPLE_INPUTS, SAMPLE_OUTPUTS
from tunery_storage.workers import Host
from tunery_worker import messages
from tunery_worker.supervisor import CompilerChild

logger = logging.getLogger(__name__)

_RENEWAL_S = 1.0  # Also how soon a cancelled job is noticed.


class _Stopping(Exception):
    """The worker is shutting down."""


def this_host(settings: Settings) -> Host:
    check_tools(settings.targets, settings.targets_file)
    tuners = tuple(plugins.installed(plugins.TUNERS))
    return Host(
        hardware=detect_hardware(), gpu=detect_gpu(), compiler=compiler_version(), tuners=tuners
    )


def run_job(store: Store, host: Host, job_id: str, stop: threading.Event) -> None:
    """Run a job if it is still queued. Setting `stop` hands it back unfinished."""
    lease = None if stop.is_set() else store.leases.claim(job_id, host.hardware)
    if lease is None:
        return
    logger.info("job %s: attempt %d", job_id, lease.job.attempts)
    with contextlib.suppress(LeaseLost), _renewing(lease) as lost:
        try:
            with _scratch_folder(store.settings.scratch, lease) as folder:
                attempt = _Attempt(store, host, lease, folder, lost, stop)
                build = attempt.run()
            lease.publish(build, attempt.tuning)
            logger.info("job %s: succeeded", job_id)
        except _Stopping:
            lease.hand_back()
        except LeaseLost:
            logger.info("job %s: cancelled, or taken over", job_id)
        except TuneryError as error:
            logger.info("job %s: failed: %s", job_id, error)
            lease.fail(JobError.of(error))
        except Exception as error:
            logger.exception("job %s: failed", job_id)
            message = f"The worker failed: {last_line(error)}"
            lease.fail(JobError(code="internal_error", message=message))


@contextlib.contextmanager
def _renewing(lease: Lease) -> Iterator[threading.Event]:
    """Keeps the lease from a thread. The event says that it is lost."""
    lost, done = threading.Event(), threading.Event()

    def renew() -> None:
        while not done.wait(min(_RENEWAL_S, lease.duration_s / 3)):
            try:
                lease.renew()
            except UnavailableError as error:
                logger.warning("job %s: %s", lease.job.id, error)
            except LeaseLost:
                lost.set()
                return

    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield lost
    finally:
        done.set()
        thread.join()


@contextlib.contextmanager
def _scratch_folder(scratch: Path, lease: Lease) -> Iterator[Path]:
    for leftover in scratch.glob(f"{lease.job.id}-*"):  # From a worker that was killed.
        shutil.rmtree(leftover, ignore_errors=True)
    folder = scratch / f"{lease.job.id}-{lease.job.attempts}"
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class _Attempt:
    def __init__(
        self,
        store: Store,
        host: Host,
        lease: Lease,
        folder: Path,
        lost: threading.Event,
        stop: threading.Event,
    ) -> None:
        self._store = store
        self._host = host
        self._lease = lease
        self._folder = folder
        self._lost = lost
        self._stop = stop
        self._job = lease.job
        self._target = self._own_target()
        self.tuning = lease.job.tuning

    def run(self) -> Build:
        job, output = self._job, self._folder / "output"
        key = build_key(job.request, job.shape_sets, self._target.hardware, self._host.compiler)
        hit = self._cached(key, output)
        if hit and hit.is_verified:
            return hit.build

        lookups = self._compile(self._assignment(output, verify_only=hit is not None))
        self._lease.report(stage="storing")
        manifest = Manifest.model_validate_json((output / MANIFEST).read_bytes())
        files = {name: self._store.blobs.put(output / name) for name in [*manifest.files, MANIFEST]}
        return Build(
            key=key,
            lookups=hit.build.lookups if hit else lookups,
            samples=job.request.samples,
            files=files,
            verification=manifest.verification,
            latency_ms=manifest.latency_ms,
        )

    def _own_target(self) -> NamedTarget:
        """Tools and trackers come from this worker's own settings, never from the database."""
        wanted = self._job.hardware
        assert wanted is not None
        if wanted.is_local:
            # What its name does not say, such as the size of a cache, is this worker's.
            own = next((each for each in self._host.offers if each.name == wanted.name), None)
            target = NamedTarget(hardware=own) if own else None
        else:
            target = self._store.settings.targets.get(wanted.name)
            target = target if target and target.hardware == wanted else None
        if target is None:
            raise TuneryError(
                "target_differs",
                f"The worker does not know the target {wanted.name!r} as the API did. "
                "Give both the same TUNERY_TARGETS, restart them, and submit the job again.",
            )
        return target

    def _cached(self, key: str, output: Path) -> Hit | None:
        """The API has looked already, but a job ahead in the queue may have built it since."""
        job = self._job
        hit = self._store.builds.find_hit(job.project, key, job.request)
        if job.tuning.trials:  # An earlier attempt tuned, so this job is no hit.
            hit = None
        if hit:
            self.tuning = hit.tuning
            if not hit.is_verified:
                self._fetch(hit.build.files, output)
        self._lease.report(cache="hit" if hit else "miss")
        return hit

    def _assignment(self, output: Path, verify_only: bool) -> messages.Assignment:
        job, request = self._job, self._job.request
        model_files = self._store.models.get(job.project, request.model).files
        samples, pin = {}, {}
        if request.samples:
            sample_files = self._store.samples.get(job.project, request.samples).files
            samples = self._fetch(sample_files, self._folder / "samples")
        if request.pin is not None:
            pin_files = self._store.pins.get(job.project, request.pin).files
            pin = self._fetch(pin_files, self._folder / "pin")
        assert job.threads is not None
        model = self._fetch(model_files, self._folder / "model")
        is_onnx = MAIN_FILE in model
        return messages.Assignment(
            model=model[MAIN_FILE if is_onnx else SYMBOL_FILE],
            params=None if is_onnx else model[PARAMS_FILE],
            shape_sets=job.shape_sets,
            sample_inputs=samples.get(SAMPLE_INPUTS),
            sample_outputs=samples.get(SAMPLE_OUTPUTS),
            pin=pin.get(PIN_FILE),
            lock_dir=self._store.settings.lock_dir,
            target=self._target,
            threads=job.threads,
            precision=request.precision,
            tuning=request.effective_tuning,
            spent=job.tuning,
            force=request.force,
            verify_only=verify_only,
            output=output,
        )

    def _fetch(self, files: Mapping[str, FileDigest], folder: Path) -> dict[str, Path]:
        paths = {name: folder / name for name in files}
        for name, path in paths.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._store.blobs.get(files[name], path)
        return paths

    def _compile(self, assignment: messages.Assignment) -> list[Lookup]:
        deadline_s = assignment.tuning.budget_s + self._store.settings.build_timeout_s
        with CompilerChild(self._folder, deadline_s) as child:
            child.send(assignment)
            try:
                return self._serve(child)
            except TuneryError as error:
                if error.code.startswith(("compiler_", "plugin_")):
                    logger.error("job %s: the compiler wrote:\n%s", self._job.id, child.log_tail())
                raise

    def _serve(self, child: CompilerChild) -> list[Lookup]:
        records, project = self._store.records, self._job.project
        while True:
            match child.receive(self._keep_going):
                case messages.HistoryWanted(keys=keys):
                    child.send(messages.Histories(by_key=records.history(project, keys)))
                case messages.RelatedWanted(target=target, templates=templates, limit=limit):
                    related = records.related(project, target, templates, limit)
                    child.send(messages.Related(records=related))
                case messages.Waited(seconds=seconds):
                    child.extend_deadline(seconds)
                case messages.Measured(record=record):
                    records.add(project, record)
                case messages.Progress() as progress:
                    self.tuning = progress.tuning or self.tuning
                    self._lease.report(**{k: v for k, v in progress if v and k != "kind"})
                case messages.Failed(error=error):
                    raise error.as_exception()
                case messages.Finished(lookups=lookups):
                    return lookups

    def _keep_going(self) -> None:
        if self._lost.is_set():
            raise LeaseLost(self._job.id)
        if self._stop.is_set():
            raise _Stopping
