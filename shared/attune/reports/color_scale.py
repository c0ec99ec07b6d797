"""The one color scale of evidence maps, for pages and for DICOM overlays."""

import numpy as np
from numpy.typing import NDArray

# RGB at −1, just below 0, just above 0, and 1. The legend in evidence.html matches these.
_COLOR_STOPS = np.array([[120, 235, 255], [20, 80, 255], [230, 30, 10], [255, 235, 60]], dtype=np.float32)
# Levels below this are transparent.
_TRANSPARENCY_THRESHOLD = 0.15


def blend_overlay(gray: NDArray[np.floating], levels: NDArray[np.floating]) -> NDArray[np.uint8]:
    """Return RGB pixels (..., 3) of an image in [0, 1] under a map of the same shape that saturates at ±1."""
    gray = gray.clip(0, 1)
    pixels = np.stack([(215 * gray).astype(np.uint8)] * 3, axis=-1)
    is_colored = np.abs(levels) > _TRANSPARENCY_THRESHOLD
    gray, levels = gray[is_colored], levels[is_colored].clip(-1, 1)
    opacity = 0.8 * (np.abs(levels) / _TRANSPARENCY_THRESHOLD - 1).clip(0, 1) * (8 * gray).clip(0, 1)
    for channel, (lowest, below_zero, above_zero, highest) in enumerate(_COLOR_STOPS.T):
        color = np.where(
            levels < 0,
            below_zero - levels * (lowest - below_zero),
            above_zero + levels * (highest - above_zero),
        )
        pixels[..., channel][is_colored] = (1 - opacity) * 215 * gray + opacity * color
    return pixels
