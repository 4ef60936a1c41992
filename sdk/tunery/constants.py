"""What the command's help shows. This module imports nothing of weight, so help opens at once."""

from typing import Literal

VERSION = "0.1.0"

HOST, CUDA = "host", "cuda"  # The workers' own CPU, and their own GPU.

JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Precision = Literal["float32", "float16"]
LossType = Literal["rank", "reg"]


class TuningDefaults:
    budget_s = 120.0
    tuner = "xgb"
    loss_type: LossType = "rank"
    seed = 0
    number = 1
    repeat = 3
    min_repeat_ms = 15.0
    enable_cpu_cache_flush = True
