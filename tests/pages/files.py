"""Files as a browser sends them."""

import io

import numpy as np


def npz(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()
