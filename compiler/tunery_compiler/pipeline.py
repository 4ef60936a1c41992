"""The compiler's path from a model to a verified artifact."""

import contextlib
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tunery.documents import TuningOptions, TuningSummary, Verification
from tunery.hardware.machine import detect_hardware
from tunery.runtime.model import load
from tunery_common.cores import Cores
from tunery_common.fitting import fitted_tuning
from tunery_common.records import Lookup
from tunery_compiler.building.artifact import write_artifact
from tunery_compiler.findings import appraise
from tunery_compiler.frontend.source import Source, each_shape_set
from tunery_compiler.imported import ImportedModel, import_source
from tunery_compiler.measuring.execution import Performance
from tunery_compiler.measuring.executors import Venue, venue_for
from tunery_compiler.packing.pack import Parcel, pack
from tunery_compiler.target import Target
from tunery_compiler.tuning.planning import keep_earlier_unless_beaten, make_plan
from tunery_compiler.tuning.records.history import RecordStore
from tunery_compiler.tuning.records.local_stores import MemoryStore
from tunery_compiler.tuning.records.pins import pinned_store
from tunery_compiler.tuning.session import TuningSession
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.verification.check import check_artifact
from tunery_compiler.verification.reference import Case, reference_case

WAITING = "waiting for a device"

_COMPARING_S, _LONGEST_COMPARISON_S = 3, 600


class Listener(Protocol):
    def stage(self, name: str) -> None: ...

    def tuning(self, summary: TuningSummary) -> None: ...

    def verification(self, result: Verification) -> None: ...


def compile_model(
    source: Source,
    target: Target,
    folder: Path,
    *,
    store: RecordStore,
    options: TuningOptions,
    cores: Cores,
    spent: TuningSummary,
    force: bool,
    listener: Listener,
    parcel: Parcel | None = None,
) -> list[Lookup]:
    """Write the artifact into `folder`. Returns what was found for its plan and its workloads."""
    stages = _Stages(listener)
    stages.enter("importing")
    with venue_for(target, cores, stages.show_waiting) as venue:
        model = import_source(source, target)
        if source.pin:
            store = pinned_store(source.pin, model.tasks)

        tuning = Tuning(store, options, cores, spent, force)
        session = tuning.run(model, model.tasks, venue, stages.enter, listener.tuning)

        stages.enter("building")
        evidence = model.evidence(store)
        write_artifact(model.program, evidence.choices(), folder)

        stages.enter("verifying")
        verify(folder, source, model.cases, venue, listener.verification)

        if parcel:
            stages.enter("racing")
            appraise(folder, model, evidence, session, venue, parcel)
            stages.enter("packing")
            pack(folder, target.hardware, parcel.runtime)
    return evidence.lookups()


def verify_again(
    source: Source, target: Target, folder: Path, cores: Cores, listener: Listener, parcel: Parcel
) -> None:
    """Check a stored artifact against other samples."""
    stages = _Stages(listener)
    stages.enter("verifying")
    with venue_for(target, cores, stages.show_waiting) as venue:
        cases = [reference_case(single) for single in each_shape_set(source)]
        verify(folder, source, cases, venue, listener.verification)
    stages.enter("packing")
    pack(folder, target.hardware, parcel.runtime)


@dataclass(frozen=True)
class Tuning:
    store: RecordStore
    options: TuningOptions
    cores: Cores
    spent: TuningSummary
    force: bool

    def run(
        self,
        model: ImportedModel,
        tasks: Sequence[Task],
        venue: Venue | None,
        enter: Callable[[str], None],
        report: Callable[[TuningSummary], None],
    ) -> TuningSession:
        enter("tuning")
        store, options = self.store, fitted_tuning(self.options, model.program.target.named)
        earlier = model.evidence(store).choices()
        session = TuningSession(tasks, store, options, self.cores, self.spent, self.force)
        report(session.summary)
        if venue is None:
            return session
        inputs = [case.inputs for case in model.cases]
        with (
            contextlib.closing(venue.runner(options)) as runner,
            contextlib.closing(venue.stage(model.program, inputs)) as stage,
        ):

            def plan(timing_s: float, limit_s: float) -> None:
                runner.close()  # Its memory and its threads are in the way.
                with stage.rehearsing(timing_s, limit_s) as rehearse:
                    make_plan(model.evidence(store), store, rehearse)

            session.run(runner, report, plan if venue.makes_plans else None)
            report(session.summary)
            runner.close()
            if session.summary.tuned:
                enter("comparing")
                rehearsing = stage.rehearsing(_COMPARING_S, _LONGEST_COMPARISON_S)
                with self.cores.held(), rehearsing as rehearse:
                    evidence = model.evidence(store)
                    keep_earlier_unless_beaten(
                        earlier, evidence, store, rehearse, lambda: venue.device
                    )
        return session


def verify(
    folder: Path,
    source: Source,
    cases: Sequence[Case],
    venue: Venue | None,
    report: Callable[[Verification], None],
) -> None:
    inputs = [case.inputs for case in cases]
    if venue:
        check_artifact(folder, source, cases, venue.perform(folder, inputs), report)
        return
    # The artifact cannot be run. A build for this machine still shows a fault of the graph's.
    stand_in = import_source(source, Target(detect_hardware(), threads=1), cases)
    with tempfile.TemporaryDirectory() as name:
        write_artifact(stand_in.program, stand_in.evidence(MemoryStore()).choices(), Path(name))
        outputs = list(map(load(name).run, inputs))
    check_artifact(folder, source, cases, Performance(outputs), report, by_stand_in=True)


class _Stages:
    def __init__(self, listener: Listener) -> None:
        self._listener, self._current = listener, ""

    def enter(self, name: str) -> None:
        self._current = name
        self._listener.stage(name)

    def show_waiting(self, is_waiting: bool) -> None:
        self._listener.stage(WAITING if is_waiting else self._current)
