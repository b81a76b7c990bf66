"""From a picture's bytes to the numbers that a tower takes."""

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from PIL.Image import Resampling
from torch import Tensor

from encoder_service.families.configs import refuse
from encoder_service.media.picture import Size
from splitserve.protocol.errors import InvalidRequestError

Pixels = NDArray[np.uint8]  # [y, x, channel], or [frame, y, x, channel]
Colour = tuple[float, float, float]

MOST_ASPECT = 200
CLIP_MEAN = 0.48145466, 0.4578275, 0.40821073
CLIP_STD = 0.26862954, 0.26130258, 0.27577711


class PixelSettings(Struct, frozen=True):
    """What all image and video processors' configs have. Each family restates its own defaults."""

    resample: Resampling = Resampling.BICUBIC
    do_resize: bool = True
    do_rescale: bool = True
    do_normalize: bool = True
    rescale_factor: float = 1 / 255
    image_mean: Colour = (0.5, 0.5, 0.5)
    image_std: Colour = (0.5, 0.5, 0.5)

    def __post_init__(self) -> None:
        if not self.do_resize:
            refuse("do_resize", False)

    def normalised(self, pixels: Pixels, device: torch.device | str = "cpu") -> Tensor:
        """Float32 [..., channel, y, x], rounded as transformers rounds.

        The bytes go to the device, which only looks each up in a table, and so rounds nothing.
        """
        scale = self.rescale_factor if self.do_rescale else 1.0
        levels = np.tile((np.arange(256) * scale).astype(np.float32), (3, 1))
        if self.do_normalize:
            levels -= np.array(self.image_mean, np.float32)[:, None]
            levels /= np.array(self.image_std, np.float32)[:, None]
        tables, raw = torch.tensor(levels, device=device), torch.tensor(pixels, device=device)
        planes = tables.new_empty(3, *raw.shape[:-1])
        for table, channel, plane in zip(tables, raw.unbind(-1), planes, strict=True):
            torch.index_select(table, 0, channel.int().flatten(), out=plane.view(-1))
        return planes.movedim(0, -3)


def blank(*shape: int) -> Pixels:
    return np.zeros((*shape, 3), np.uint8)


def check_aspect(size: Size) -> None:
    """For families that keep a picture's shape, and would blow a sliver up."""
    if max(size) > MOST_ASPECT * min(size):
        raise InvalidRequestError(
            f"The picture is {size[0]} x {size[1]}, and for this model no side may be over "
            f"{MOST_ASPECT} times the other; cut it up."
        )
