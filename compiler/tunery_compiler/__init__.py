"""Compiles an ONNX model into a tuned, verified artifact. It knows no HTTP, queue or SQL.

The names in `__all__` are the public surface. The modules behind them are not.
"""

import tunery_common  # noqa: F401 It must come before TVM.
from tunery_compiler.kernels.scheduled.template import ScheduleTemplate
from tunery_compiler.library import apply_history_best, build, extract_tasks, import_model, tune
from tunery_compiler.tuning.records.local_stores import RecordFile
from tunery_compiler.tuning.tuners.tuner import Tuner

__all__ = [
    "RecordFile",
    "ScheduleTemplate",
    "Tuner",
    "apply_history_best",
    "build",
    "extract_tasks",
    "import_model",
    "tune",
]
