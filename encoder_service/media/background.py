"""What shows through a transparent picture: white, unless the picture would vanish on it."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_LOST_ON_BLACK, _LOST_ON_WHITE = slice(0, 48), slice(224, 256)  # levels of gray
_SHARE_OF_OUTLINE = 0.05  # that may be lost


def contrasting_background(strips: Iterable[Image.Image]) -> str:
    """The colour that the outline of a picture, given in RGBA strips, stands out from.

    Only the outline counts: a white face with a dark line around it is still seen on white.
    """
    outline = sum(map(_outline_by_gray, strips), np.zeros(256))
    allowed = _SHARE_OF_OUTLINE * outline.sum()
    if outline[_LOST_ON_WHITE].sum() <= allowed:
        return "white"
    return "black" if outline[_LOST_ON_BLACK].sum() <= allowed else "gray"


def flattened(image: Image.Image, background: str) -> Image.Image:
    """From RGBA to RGB."""
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image).convert("RGB")


def _outline_by_gray(image: Image.Image) -> NDArray[np.float64]:
    """For each level of gray, how much more opaque its pixels are than their clearest neighbour."""
    alpha = np.asarray(image.getchannel("A"))
    around = np.pad(alpha, 1, "edge")
    above_or_below = np.minimum(around[:-2, 1:-1], around[2:, 1:-1])
    beside = np.minimum(around[1:-1, :-2], around[1:-1, 2:])
    step = alpha - np.minimum(alpha, np.minimum(above_or_below, beside))
    edge = step > 0
    gray = np.asarray(image.convert("L"))
    return np.bincount(gray[edge], step[edge], 256).astype(np.float64)
