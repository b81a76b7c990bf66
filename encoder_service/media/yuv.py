"""From the 8-bit YUV of most video to RGB, in the 16-bit fixed point of FFmpeg's x86 code.

That code has made the frames that transformers' users see. FFmpeg rounds otherwise, by up to 3
levels, on other CPUs and in its bit-exact mode.
"""

from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange
from numpy.typing import NDArray
from PIL import Image

_ROWS_PER_CHROMA = {"yuv420p": 2, "yuvj420p": 2, "yuv422p": 1, "yuvj422p": 1}
_BT601, _BT709 = (0.299, 0.114), (0.2126, 0.0722)  # the shares of red and blue in luma
_MATRICES = {1: _BT709, 2: _BT601, 5: _BT601, 6: _BT601}  # by ITU-T H.273, where 2 is "unspecified"
_FRACTION_BITS = 13


def plain_yuv_to_rgb(frame: av.VideoFrame) -> Image.Image | None:
    """None for any other kind of frame. Each chroma sample is repeated."""
    rows, matrix = _ROWS_PER_CHROMA.get(frame.format.name), _MATRICES.get(frame.colorspace)
    fields = 2 if frame.interlaced_frame else 1  # their rows alternate, in chroma as in luma
    if rows is None or matrix is None or frame.width % 2 or frame.height % (2 * fields):
        return None
    if frame.planes[0].line_size < 0:  # stored from the bottom up, so its buffer is not its rows
        return None
    stored: Any = frame.planes  # PyAV does not declare them as buffers
    y, u, v = (
        np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]
        for plane in stored
    )
    is_full = frame.color_range == ColorRange.JPEG or frame.format.name.startswith("yuvj")
    black, luma_gain, chroma_gain = (0, 1.0, 2.0) if is_full else (16, 255 / 219, 255 / 112)
    red, blue = matrix
    green, v_to_red, u_to_blue = 1 - red - blue, chroma_gain * (1 - red), chroma_gain * (1 - blue)
    luma = _scaled(y, black, luma_gain).reshape(-1, rows, fields * frame.width)
    differences = (
        _scaled(v, 128, v_to_red),
        _scaled(u, 128, -u_to_blue * blue / green) + _scaled(v, 128, -v_to_red * red / green),
        _scaled(u, 128, u_to_blue),
    )
    repeated = (each.repeat(2, 1).reshape(len(luma), 1, -1) for each in differences)
    planes = ((luma + each).clip(0, 255) for each in repeated)
    return Image.merge(
        "RGB", [Image.fromarray(p.astype(np.uint8).reshape(y.shape)) for p in planes]
    )


def _scaled(plane: NDArray[np.uint8], zero: int, gain: float) -> NDArray[np.int16]:
    """Each product is rounded down."""
    products = (np.arange(256) - zero) * round(gain * (1 << _FRACTION_BITS))
    return (products >> _FRACTION_BITS).astype(np.int16).take(plane)
