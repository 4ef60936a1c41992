"""The search's time, and the end of a search that can give nothing."""

from collections.abc import Callable

from tunery.documents import SearchProgress


class NothingToGain(Exception):
    """Its message says why the model stays in float32."""


class Budget:
    def __init__(
        self, seconds: float, clock: Callable[[], float], report: Callable[[SearchProgress], None]
    ) -> None:
        self.total_s, self._clock, self._report = seconds, clock, report
        self._began = clock()
        self.has_cut_short = False  # Whether a step was left out for lack of time.

    @property
    def spent_s(self) -> float:
        return self._clock() - self._began

    @property
    def left_s(self) -> float:
        return self.total_s - self.spent_s

    def allows(self, seconds: float) -> bool:
        self.has_cut_short |= self.left_s <= seconds
        return self.left_s > seconds

    def require(self) -> None:
        if not self.allows(0):
            raise NothingToGain("The budget ended before a narrower model could be measured.")

    def count(self, share: float, each_s: float, fewest: int, most: int) -> int:
        """Of steps that take `each_s`, within a share of the whole."""
        fitting = int(share * self.total_s / max(each_s, 1e-9))
        self.has_cut_short |= fitting < most
        return min(max(fitting, fewest), most)

    def report(self, progress: SearchProgress) -> None:
        self._report(progress.model_copy(update={"seconds": round(self.spent_s, 3)}))
