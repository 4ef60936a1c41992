"""Tries an artifact whose loops may not end where it can be stopped, before it is run for good."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from tunery_compiler.measuring.execution import LoadedModel
from tunery_compiler.measuring.forked import CallFailed, Forked
from tunery_compiler.verification.reference import Case

# Times the limit. If the reference has ended, the artifact is more likely slow than endless.
_PATIENCE, _PATIENCE_AFTER_REFERENCE = 1.5, 10


def require_loops_to_end(folder: Path, cases: Sequence[Case]) -> None:
    with contextlib.closing(Forked(lambda: LoadedModel(folder), threads=1)) as fork:
        for case in (each for typical in cases for each in typical.at_every_size):
            if limit := case.source.loop_limit:
                patience = _PATIENCE_AFTER_REFERENCE if case.loops_have_ended else _PATIENCE
                try:
                    fork.call(seconds := patience * limit.seconds, LoadedModel.run, case.inputs)
                except CallFailed as failure:  # Any other is for the real run to report.
                    if failure.status == "timeout":
                        raise limit.exceeded((), f"{seconds:.0f} s") from None
