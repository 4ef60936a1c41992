"""Runs a tuning session on tasks alone."""

import contextlib
import ctypes
import faulthandler

from tests.compiling import HOST
from tunery.documents import TuningOptions, TuningSummary
from tunery_common.cores import Cores
from tunery_common.hardware import Hardware
from tunery_common.settings import lock_dir
from tunery_compiler.measuring.runner import LocalRunner, Outcome, Runner
from tunery_compiler.target import Target
from tunery_compiler.tuning.job import TuningJob
from tunery_compiler.tuning.records.history import best_of
from tunery_compiler.tuning.session import TuningSession
from tunery_compiler.tuning.similar import similar_candidates
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.workloads import Dense

SMALL = Task(Dense(rows=24, depth=32, columns=64), HOST, calls=1)


def session_after(
    tasks, notebook, runner=None, spent=None, force=False, wants_plan=False, job=None, **fields
):
    """`job` has more fields of the `TuningJob`."""
    cores = getattr(runner, "cores", None) or Cores(lock_dir())
    job = TuningJob(TuningOptions(**fields), cores, spent or TuningSummary(), force, **(job or {}))
    session = TuningSession(tasks, notebook, job)
    session.try_first(similar_candidates(session.open_tasks, notebook))
    with session.offered(), contextlib.closing(LocalRunner(HOST, job.options)) as local:
        session.run(runner or local, notebook.tuning, wants_plan)
    return session


def tune(*arguments, **options):
    return session_after(*arguments, **options).summary


def chosen(task, notebook):
    return best_of(task, notebook.history([task.key])[task.key].records)


def segfault(*_):
    faulthandler.disable()  # Its dump would look like a failure of the suite.
    ctypes.string_at(0)


def surprising(candidate):
    """A rule that the estimates know nothing of."""
    knobs = {"unroll": 1, "prefetch": 0} | candidate.knobs  # Strassen has neither.
    return candidate.cycles * (1.6 if knobs["unroll"] == 4 else 1) * (1 + 0.4 * knobs["prefetch"])


class SimulatedMachine(Runner):
    """Its times follow a rule. For tests of the search alone."""

    # Nothing of the real CPU: a task's key seeds its search, which must go alike on every machine.
    target = Target(
        Hardware(
            cpu="Simulated",
            triple="x86_64-linux-gnu",
            level="x86-64-v3",
            features=(),
            l2_bytes=2**19,
            cores=2,
        ),
        threads=1,
    )

    def __init__(self, cycles=surprising, batch_size=2):
        self.cycles, self.batch_size = cycles, batch_size
        self.measured = []

    @classmethod
    def task(cls, rows=200, depth=256, columns=192, calls=1):
        return Task(Dense(rows=rows, depth=depth, columns=columns), cls.target, calls)

    def prepare(self, candidates, timeout_s):
        pass

    def check(self, candidate, timeout_s):
        return Outcome("ok")

    def measure(self, candidate, best, timeout_s):
        self.measured.append(candidate)
        return Outcome("ok", self.cycles(candidate) / 3e9)
