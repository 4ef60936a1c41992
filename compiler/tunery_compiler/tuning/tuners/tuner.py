"""What a tuner provides, and how one is found by its name."""

import contextlib
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from tunery.documents import TuningOptions
from tunery.errors import TuneryError, last_line
from tunery_common import plugins
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.kernels.scheduled.auto_schedule import AutoScheduleTemplate
from tunery_compiler.tuning.search import Measurement, Search
from tunery_compiler.workloads import Workload


class Tuner(ABC):
    """One object serves all of a job's workloads."""

    def __init__(self, options: TuningOptions) -> None:
        self.options = options

    def learn(self, past: Iterable[Measurement]) -> None:  # noqa: B027
        """Called once, first, with the stored results of this hardware, of any workload."""

    @abstractmethod
    def propose(self, search: Search) -> Candidate | None:
        """The next to measure, or None to leave this workload."""

    def close(self) -> None:  # noqa: B027
        """Called once, last."""


def tuner_for(workload: Workload, name: str) -> str:
    """Plug-ins get plain workloads, MetaSchedule those that it can define, the default the rest."""
    is_able = _is_built_in(name) and (
        name != "metaschedule" or AutoScheduleTemplate.accepts(workload)
    )
    return name if workload.is_plain or is_able else TuningOptions().tuner


class CheckedTuner:
    """An installed tuner. Whatever it does wrong is reported as its fault."""

    def __init__(self, name: str, options: TuningOptions) -> None:
        self._name, points = name, plugins.installed(plugins.TUNERS)
        plugins.check_tuner(self._name, list(points))
        with self._blamed():
            self._tuner: Tuner = plugins.load_class(points[self._name], Tuner)(options)

    def learn(self, past: Iterable[Measurement]) -> None:
        if not _is_built_in(self._name):
            past = (each for each in past if each.candidate.template.workload.is_plain)
        with self._blamed():
            self._tuner.learn(past)

    def propose(self, search: Search) -> Candidate | None:
        with self._blamed():
            candidate = self._tuner.propose(search)
            if candidate is not None and not _is_untried(candidate, search):
                raise ValueError("it proposed what is not among the workload's untried candidates")
            return candidate

    def close(self) -> None:
        with self._blamed():
            self._tuner.close()

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except TuneryError:
            raise
        except Exception as error:
            traceback.print_exc()
            message = f"The tuner {self._name!r} failed: {last_line(error)}"
            raise TuneryError("plugin_failed", message) from error


def _is_built_in(name: str) -> bool:
    point = plugins.installed(plugins.TUNERS).get(name)
    return point is not None and point.module.startswith(f"{__package__}.")


def _is_untried(candidate: Candidate, search: Search) -> bool:
    is_trace = candidate.template is search.task.auto_schedule
    return (is_trace or candidate in search.task.candidates) and search.is_new(candidate)
