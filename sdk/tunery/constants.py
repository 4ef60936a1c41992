"""What the command's help shows. This module imports nothing of weight, so help opens at once."""

from typing import Literal

VERSION = "0.1.0"

MOST_SEED = 2**64 - 1  # For random operators.

HOST, CUDA = "host", "cuda"  # The workers' own CPU, and their own GPU.
MOST_THREADS = 1024

JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
UNFINISHED = ("queued", "running")
Precision = Literal["float32", "float16", "bfloat16", "int8", "auto"]
SEARCHED_PRECISIONS = ("bfloat16", "int8", "auto")  # They name what a layer may use.
DEFAULT_MAX_ERROR = 0.01
FEWEST_CALIBRATION_INPUTS = 8
LossType = Literal["rank", "reg"]


class TuningDefaults:
    budget_s = 120.0  # With a trial limit or early stopping, and for a search for precisions.
    longest_s = 600.0  # With none of those, however much is still gained.
    tuner = "xgb"
    loss_type: LossType = "rank"
    seed = 0
    number = 1
    repeat = 3
    min_repeat_ms = 15.0
    enable_cpu_cache_flush = True


# For a job's field in the OpenAPI document, and for its flag.
OPTION_HELP = {
    "force": "Tune settled workloads too.",
    "open": "Keep sizes open that the sample inputs would fix, and tune for the samples' sizes.",
    "precision": "bfloat16, int8 and auto (either) name what a CPU's layers may use, within an "
    "error limit. They need calibration data. float16 is for a GPU's tensors.",
    "max_error": "The most that an output may differ from the float32 model's, as a share of its "
    f"norm. By default {DEFAULT_MAX_ERROR}.",
    "keep_float32": "Layers that stay in float32, by name or by a pattern such as 'head.*'.",
    "release": "Make it the next version of this release, if it succeeds and passes its gates.",
    "budget_s": "The most wall time for tuning. By default it stops when little is left to gain.",
    "trials": "0 uses stored records and defaults only.",
    "early_stopping": "Leave a workload after so many trials without a gain.",
    "seed": "For the tuner's random choices.",
    "number": "The fewest calls in a repeat.",
    "repeat": "Repeats in a timing.",
    "min_repeat_ms": "The shortest that a repeat lasts.",
    "enable_cpu_cache_flush": "Time with cold weights, as a whole model has them.",
}
