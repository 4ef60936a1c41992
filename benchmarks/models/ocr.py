"""PP-OCRv4 (Apache-2.0), as the rapidocr-onnxruntime package has it, and images for it."""

from pathlib import Path

import numpy as np

from benchmarks.models.writer import from_wheel
from tunery.arrays import Array

LINE_HEIGHT = 48

_WHEEL = "rapidocr-onnxruntime==1.4.4"


def detection(folder: Path) -> Path:
    """For sides that 32 divides."""
    return from_wheel(_WHEEL, "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx", folder)


def recognition(folder: Path) -> Path:
    return from_wheel(_WHEEL, "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx", folder)


def printed(batch: int, channels: int, height: int, width: int) -> dict[str, Array]:
    """Lines of dark strokes on white. In noise the detector finds nothing, and gives only zeros."""
    strokes = np.random.default_rng(1).random((batch, 1, height // 6 + 1, width // 3 + 1)) < 0.4
    is_line = abs(np.arange(height) % LINE_HEIGHT - LINE_HEIGHT / 2) < LINE_HEIGHT / 4
    ink = strokes.repeat(6, 2).repeat(3, 3)[:, :, :height, :width] & is_line[:, None]
    return {"x": np.where(ink, -1, 1).repeat(channels, 1).astype(np.float32)}
