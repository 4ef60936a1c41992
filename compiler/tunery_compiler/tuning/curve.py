"""How the kernels' time fell while a job tuned."""

from tunery.documents.manifest import CurvePoint
from tunery_compiler.tuning.tasks import Task

_MOST_POINTS = 200


class Curve:
    """Until its first trial, a workload counts with that trial's time. So meeting it is no step."""

    def __init__(self) -> None:
        self._first_s: dict[Task, float] = {}
        self._steps: list[tuple[int, float, Task, float | None]] = []

    def begin(self, task: Task, best_s: float | None) -> None:
        if best_s:
            self._first_s.setdefault(task, best_s)

    def note(self, trials: int, seconds: float, task: Task, best_s: float | None) -> None:
        self.begin(task, best_s)
        self._steps.append((trials, seconds, task, best_s))

    def points(self) -> list[CurvePoint]:
        if not self._steps:
            return []
        best_s = dict(self._first_s)

        def point(trials: int, seconds: float) -> CurvePoint:
            total_s = sum(task.calls * each for task, each in best_s.items())
            return CurvePoint(trials=trials, seconds=round(seconds, 2), kernels_ms=1000 * total_s)

        points = [point(self._steps[0][0] - 1, self._steps[0][1])]
        for trials, seconds, task, found_s in self._steps:
            if found_s and found_s != best_s[task]:
                best_s[task] = found_s
                points.append(point(trials, seconds))
        stride = len(points) // _MOST_POINTS + 1
        return [*points[::stride], point(*self._steps[-1][:2])]
