"""What a tuner provides, and how one is found by its name."""

import contextlib
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from tunery.documents import TuningOptions
from tunery.errors import TuneryError, last_line
from tunery_common import plugins
from tunery_compiler.kernels.catalogue import Candidate
from tunery_compiler.tuning.search import Result, Search


class Tuner(ABC):
    """One object serves all of a job's workloads."""

    def __init__(self, options: TuningOptions) -> None:
        self.options = options

    def learn(self, past: Iterable[Result]) -> None:  # noqa: B027
        """Called once, first, with the stored results of this hardware, of any workload."""

    @abstractmethod
    def propose(self, search: Search) -> Candidate | None:
        """The next to measure, or None to leave this workload."""

    def close(self) -> None:  # noqa: B027
        """Called once, last."""


class CheckedTuner:
    """The tuner that the options name. Whatever it does wrong is reported as its fault."""

    def __init__(self, options: TuningOptions) -> None:
        self._name, points = options.tuner, plugins.installed(plugins.TUNERS)
        plugins.check_tuner(self._name, list(points))
        with self._blamed():
            self._tuner: Tuner = plugins.load_class(points[self._name], Tuner)(options)

    def learn(self, past: Iterable[Result]) -> None:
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


def _is_untried(candidate: Candidate, search: Search) -> bool:
    if candidate.template is search.task.auto_schedule:
        return search.is_new(candidate)
    return candidate in search.untried
