"""One attempt at one job: fetch its files, have the child compile them, and publish."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tunery.digests import FileDigest
from tunery.documents import Verification
from tunery.documents.manifest import ARTIFACTS, BUNDLE, GRAPH, MANIFEST, Graph, Manifest
from tunery.documents.waiting import WAITING_FOR_CORES
from tunery.errors import DamagedError, InputError, TuneryError, UnavailableError
from tunery.scratch import scratch_folder
from tunery_common.records import Lookup
from tunery_common.runtimes import RuntimeFiles, runtime_for
from tunery_common.targets import NamedTarget
from tunery_formats.calibration.stored import unpack_sets
from tunery_formats.uploads import MAIN_FILE, PARAMS_FILE, SYMBOL_FILE
from tunery_storage.builds import Build, Hit, build_key
from tunery_storage.files import BlobRemoved
from tunery_storage.job_rows import JobRow
from tunery_storage.leases import Lease
from tunery_storage.store import Store
from tunery_storage.uploads import PIN_FILE, SAMPLE_INPUTS, SAMPLE_OUTPUTS, Uploads
from tunery_storage.workers import Host
from tunery_worker import messages
from tunery_worker.child_requests import ChildRequests, blame_a_full_disk
from tunery_worker.job_log import JobLogWriter
from tunery_worker.lease_keeper import LeaseKeeper
from tunery_worker.memory import memory_cap
from tunery_worker.supervisor import CompilerChild, RetryableError

logger = logging.getLogger(__name__)

Announce = Callable[[JobRow], None]  # Tells idle workers that a job could use their help.


class Attempt:
    def __init__(
        self, store: Store, host: Host, lease: Lease, keeper: LeaseKeeper, announce: Announce | None
    ) -> None:
        self._announce = announce
        self._store = store
        self._host = host
        self._lease = lease
        self._keeper = keeper
        self._retrying = keeper.retrying
        self._job = lease.job
        self._target = self._own_target()
        self._tuning = lease.job.tuning
        self._log = JobLogWriter(lease.note)
        self._stage, self._verification = lease.job.stage, Verification()

    def run(self) -> None:
        self._retrying(self._store.check_room)
        try:
            with scratch_folder(self._store.settings.scratch, f"{self._job.id}-") as folder:
                build = self._build(folder)
            self._retrying(self._lease.publish, build, self._tuning)
        except BlobRemoved as error:
            raise RetryableError(error.code, "Its files were removed before it ended.") from error
        except OSError as error:
            blame_a_full_disk(self._store, error)
            raise

    def _build(self, folder: Path) -> Build:
        job, output = self._job, folder / "output"
        hardware = self._target.hardware
        key = build_key(job.request, job.shape_sets, hardware, self._host.builder_for(hardware))
        hit = self._cached(key, output)
        if hit and hit.is_verified:
            return hit.build

        assignment = self._assignment(folder, output, verify_only=hit is not None)
        try:
            lookups = self._compile(folder, assignment)
        except TuneryError as error:
            if self._stage == "verifying" and self._artifact_is_at_fault(error, assignment):
                self._evict(key)
            raise
        self._log.stage("storing")
        self._report(stage="storing")
        manifest = Manifest.model_validate_json((output / MANIFEST).read_bytes())
        graph = Graph.model_validate_json((output / GRAPH).read_bytes())
        files = {}
        for name in (name for name in ARTIFACTS if (output / name).exists()):
            self._keeper.raise_if_interrupted()
            files[name] = self._retrying(self._store.files.put, output / name)
        return Build(
            key=key,
            lookups=hit.build.lookups if hit else lookups,
            samples=job.request.samples,
            files=files,
            verification=manifest.verification,
            accuracy=manifest.accuracy,
            latency_ms=manifest.latency_ms,
            speed=manifest.speed,
            warnings=manifest.warnings,
            shape_sets=[variant.inputs for variant in graph.variants],
        )

    def _artifact_is_at_fault(self, error: TuneryError, assignment: messages.Assignment) -> bool:
        """A user's own samples may be what is wrong, so ONNX Runtime decides."""
        if error.code == "verification_failed":
            return bool((self._verification.host_check or self._verification).onnxruntime_disagrees)
        if error.code == "invalid_inputs":  # With no outputs given, ONNX Runtime has taken them.
            return assignment.sample_outputs is None
        return error.code in ("run_failed", "compiler_crashed")

    def _evict(self, key: str) -> None:
        if self._retrying(self._store.builds.evict, self._job.project, key):
            self._lease.note("The artifact has failed on these inputs, and has left the cache.")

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
            target = target and target.narrowed_to(wanted)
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
        hit = None
        # If an earlier attempt tuned, this job is no hit.
        if not (job.tuning.trials or self._retrying(self._lease.claims.tallies)):
            hit = self._retrying(self._store.builds.find_hit, job.project, key, job.request)
        if hit and not hit.is_verified:
            try:
                self._fetch({n: f for n, f in hit.build.files.items() if n != BUNDLE}, output)
            except DamagedError:
                hit = None
        self._tuning = hit.tuning if hit else self._tuning
        self._report(cache="hit" if hit else "miss")
        return hit

    def _assignment(self, folder: Path, output: Path, verify_only: bool) -> messages.Assignment:
        job, request, store = self._job, self._job.request, self._store

        def fetched(uploads: Uploads[Any], upload_id: str | None) -> dict[str, Path]:
            if not upload_id:
                return {}
            stored = self._retrying(uploads.get, job.project, upload_id)
            return self._fetch(stored.files, folder / uploads.table.name)

        model = fetched(store.models, request.model)
        samples, pin = fetched(store.samples, request.samples), fetched(store.pins, request.pin)
        calibration = fetched(store.calibrations, None if verify_only else request.calibration)
        assert job.threads is not None
        is_onnx, cap = MAIN_FILE in model, memory_cap(store.settings.limits)
        has_runtime = self._target.hardware.name not in self._host.without_runtime
        return messages.Assignment(
            model=model[MAIN_FILE if is_onnx else SYMBOL_FILE],
            params=None if is_onnx else model[PARAMS_FILE],
            shape_sets=job.shape_sets,
            sample_inputs=samples.get(SAMPLE_INPUTS),
            sample_outputs=samples.get(SAMPLE_OUTPUTS),
            pin=pin.get(PIN_FILE),
            lock_dir=store.settings.lock_dir,
            limits=store.settings.limits.model_copy(update={"compiler_memory_bytes": cap}),
            target=self._target,
            threads=job.threads,
            precision=request.precision,
            calibration=unpack_sets(folder / store.calibrations.table.name) if calibration else {},
            max_error=request.max_error,
            keep_float32=request.keep_float32,
            tuning=request.effective_tuning,
            spent=job.tuning,
            force=request.force,
            verify_only=verify_only,
            model_name=job.model_name,
            job_id=job.id,
            job_url=job.page_url,
            runtime=self._runtime() if has_runtime else None,
            memory_cap=cap,
            output=output,
        )

    def _runtime(self) -> RuntimeFiles | None:
        try:
            return runtime_for(self._target, self._store.settings.home)
        except InputError as error:  # The operator's, and no fault of the job.
            raise TuneryError(error.code, error.message) from error

    def _fetch(self, files: Mapping[str, FileDigest], folder: Path) -> dict[str, Path]:
        paths = {name: folder / name for name in files}
        for name, path in paths.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._keeper.raise_if_interrupted()
            self._retrying(self._store.files.get, files[name], path)
        return paths

    def _compile(self, folder: Path, assignment: messages.Assignment) -> list[Lookup]:
        with CompilerChild(folder, assignment.tuning.limit_s, self._store.settings) as child:
            child.send(assignment)
            try:
                options = assignment.tuning
                if options.trials != 0 and options.limit_s > 0 and not assignment.verify_only:
                    self._offer()
                return self._serve(child)
            except TuneryError as error:
                if error.code.startswith(("compiler_", "plugin_")):
                    logger.error("the compiler wrote:\n%s", child.log_tail())
                if not isinstance(error, InputError | UnavailableError):
                    blame_a_full_disk(self._store, error)
                raise
            finally:
                with contextlib.suppress(UnavailableError):  # Then they lapse.
                    self._lease.claims.release()

    def _serve(self, child: CompilerChild) -> list[Lookup]:
        requests = ChildRequests(
            self._store, self._job.project, self._lease.claims, self._keeper, self._log.record
        )
        while True:
            match child.receive(self._keeper.raise_if_interrupted):
                case messages.Progress() as progress:
                    self._tuning = progress.tuning or self._tuning
                    self._stage = progress.stage or self._stage
                    self._verification = progress.verification or self._verification
                    self._log.progress(progress)
                    self._report(**{k: v for k, v in progress if v and k != "kind"})
                case messages.AboutCores(news=news):
                    self._log.cores(news)
                    if news != "passed_over":
                        stage = WAITING_FOR_CORES if news == "waiting" else self._stage
                        self._retrying(self._lease.report, stage=stage)
                case messages.Offered(workloads=workloads, most_helpers=most_helpers):
                    self._offer(workloads=workloads, most_helpers=most_helpers)
                case messages.Withdrawn():
                    if count := self._retrying(self._store.offers.withdraw, self._job):
                        self._lease.note(f"{count} other worker{'s' * (count > 1)} helped to tune.")
                case messages.Finished(lookups=lookups):
                    return lookups
                case message:
                    requests.answer(child, message)

    def _offer(self, **terms: Any) -> None:
        """A target's devices are shared out by their tracker, and one job can use them all."""
        if self._announce and self._target.hardware.is_local:
            self._retrying(self._store.offers.make, self._job, self._host.compiler, **terms)
            self._announce(self._job)

    def _report(self, **columns: Any) -> None:
        self._retrying(self._lease.report, **columns)
        if "stage" in columns:
            logger.info("job entered a stage", extra={"stage": columns["stage"]})
