"""Silero VAD (MIT), as its package has it, and a sound that it takes for a voice."""

from pathlib import Path

import numpy as np

from benchmarks.models.writer import from_wheel
from tunery.arrays import Array

RATE = 16_000


def silero_vad(folder: Path) -> Path:
    return from_wheel("silero-vad==5.1.2", "silero_vad/data/silero_vad.onnx", folder)


def vowels(duration_s: int) -> Array:
    """One each second: the harmonics of a wavering pitch, under two formants."""
    seconds = np.arange(duration_s * RATE) / RATE
    phase = 2 * np.pi * (120 * seconds + 2 * np.sin(2 * np.pi * 2 * seconds))
    gains = {
        n: sum(np.exp(-(((120 * n - f) / 200) ** 2)) for f in (600, 1300)) for n in range(1, 20)
    }
    sound = sum(gain * np.sin(n * phase) for n, gain in gains.items())
    return (0.1 * sound * np.sin(2 * np.pi * seconds).clip(0)).astype(np.float32)
