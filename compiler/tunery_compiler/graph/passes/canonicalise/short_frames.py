"""The factors of a short STFT, with the errors that ONNX Runtime's have.

A vocoder feeds the phases of such frames to its layers, also those of bins that are empty but for
rounding. Exact factors would give other phases, and so another waveform, or 0 / 0. What decides
them is that ONNX Runtime computes its angles in float32. That moves a factor by up to 3e-5.
"""

import numpy as np

from tunery.arrays import Array

LONGEST = 32  # The errors grow with the length.

_PI = np.float32(np.pi)


def factors(length: int) -> Array:
    """By sample and bin."""
    if length.bit_count() == 1:
        return _by_halves(np.eye(length))
    # Bluestein's rule: a convolution with a chirp, through transforms of a power of two.
    longer, places = 1 << (2 * length - 2).bit_length(), np.arange(length, dtype=np.float32)
    chirp = _turned(-_PI * places * places / np.float32(length))
    response = np.zeros(longer, complex)
    response[:length], response[:-length:-1] = chirp.conj(), chirp[1:].conj()
    spectra = _by_halves(np.eye(length, longer) * chirp[:, None]) * _by_halves(response)
    return _by_halves(spectra)[:, -np.arange(length)] * chirp / longer


def _by_halves(rows: Array) -> Array:
    """The transforms of the even samples and of the odd ones give that of the last axis."""
    if (length := rows.shape[-1]) == 1:
        return rows
    even, odd = (np.tile(_by_halves(rows[..., n::2]), 2) for n in (0, 1))
    return even + odd * _turned(np.arange(length, dtype=np.float32) * (-2 * _PI / length))


def _turned(angles: Array) -> Array:
    return np.exp(1j * angles.astype(float)).astype(np.complex64).astype(complex)
