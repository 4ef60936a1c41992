"""When a job with no budget stops tuning.

Gains are those of the kernels' records, as shares of the model's kernel time. The whole model
shows about half of them.
"""

import math

from tunery.documents.tuning import StopReason

USUAL_S = 30.0  # On a CPU, with the plan. Only a large gain that is still coming gets more.
MOST_FOR_PLANNING = 0.6  # Of that.
PLAN_MARGIN = 1.25  # A plan that runs out of time is lost, and its time is only an estimate.

_LITTLE, _STILL_COMING, _LARGE = 0.005, 0.015, 0.15
_NEGLIGIBLE_S = 2e-6  # In one run of a model, whatever share that is.
# The next so many trials are expected to gain what the last so many did.
_WINDOW_PER_WORKLOAD, _LEAST_WINDOW, _MOST_WINDOW = 3, 8, 30
_PATIENCE_PER_SHARE, _MOST_PATIENCE = 100, 8  # So one trial without a gain for each percent.
# A GPU's or a device's defaults are further from its best, and its first gains come later.
_DEVICE_FACTOR = 4


class StopRule:
    def __init__(self, workloads: int, is_device: bool) -> None:
        self._is_device = is_device
        self._factor = _DEVICE_FACTOR if is_device else 1
        window = min(max(_WINDOW_PER_WORKLOAD * workloads, _LEAST_WINDOW), _MOST_WINDOW)
        self._window = self._factor * window
        self._saved_s: list[tuple[int, float]] = []

    def patience(self, share: float) -> int:
        """The trials without a gain after which a workload with this share is left alone."""
        return self._factor * min(max(math.ceil(_PATIENCE_PER_SHARE * share), 1), _MOST_PATIENCE)

    def note(self, trials: int, saved_s: float) -> None:
        """What a run saves over the defaults. `trials` leaves out each workload's first."""
        self._saved_s.append((trials, saved_s))

    def verdict(self, model_s: float, seconds: float, has_met_all: bool) -> StopReason | None:
        """`model_s` is the kernels' time now, and `seconds` what tuning takes if it stops now.

        Until it `has_met_all` workloads, one whose estimate is far too low may hide a gain.
        """
        trials, saved_s = self._saved_s[-1]
        earlier = [s for count, s in self._saved_s if count <= trials - self._window]
        expected_s = saved_s - (earlier[-1] if earlier else self._saved_s[0][1])
        if earlier and has_met_all and expected_s < max(_LITTLE * model_s, _NEGLIGIBLE_S):
            return "converged"
        if self._is_device or seconds < USUAL_S:
            return None
        if saved_s < _LARGE * (model_s + saved_s):
            return "small_gain"
        return "converged" if expected_s < _STILL_COMING * model_s else None
