"""Gemma 3: a picture is squeezed to one square, whose rows all see each other."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import torch
from msgspec import Meta, Struct, field
from PIL.Image import Resampling
from torch import Tensor, nn
from transformers.models.gemma3.configuration_gemma3 import Gemma3Config
from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector
from transformers.models.siglip.modeling_siglip import SiglipVisionModel

from encoder_service.families.adapter import Adapter, Setup, read_options
from encoder_service.families.configs import read_config, refuse
from encoder_service.families.pixels import Pixels, PixelSettings, blank
from encoder_service.media.picture import Picture, Size, library_versions
from encoder_service.tower import cell_sums
from shared.model.layout import Layout, MediaItem

Box = tuple[int, int, int, int]  # left, top, right, bottom

_START_TOKEN, _ROW_TOKEN, _END_TOKEN = "<start_of_image>", "<image_soft_token>", "<end_of_image>"


class Gemma3Options(Struct, frozen=True):
    do_pan_and_scan: bool | None = None


class Gemma3Preprocessing(PixelSettings, frozen=True):
    resample: Resampling = Resampling.BILINEAR
    size: dict[str, int] = field(default_factory=lambda: {"height": 224, "width": 224})
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: Annotated[int, Meta(ge=1)] = 256
    pan_and_scan_max_num_crops: Annotated[int, Meta(ge=1)] = 4
    pan_and_scan_min_ratio_to_activate: float = 1.2

    def crops(self, size: Size) -> list[Box]:
        """The parts that pan-and-scan cuts a long picture into."""
        (width, height), long, short = size, max(size), min(size)
        count = min(math.floor(long / short + 0.5), long // self.pan_and_scan_min_crop_size)
        count = min(max(count, 2), self.pan_and_scan_max_num_crops)
        step = math.ceil(long / count)
        if (
            long / short < self.pan_and_scan_min_ratio_to_activate
            or min(step, short) < self.pan_and_scan_min_crop_size
        ):
            return []
        spans = [(start, min(start + step, long)) for start in range(0, long, step)]
        return [(a, 0, b, height) if width >= height else (0, a, width, b) for a, b in spans]


class Gemma3(Adapter[Pixels]):
    kinds = ("image",)

    def __init__(self, setup: Setup) -> None:
        self.settings = setup.read_processor("image_processor", Gemma3Preprocessing)
        self.preprocessing = f"{self.settings} {library_versions()}"
        config = read_config(setup.checkpoint.config, Gemma3Config)
        vision = config.vision_config
        if vision.model_type != "siglip_vision_model":
            refuse("vision_config.model_type", vision.model_type)
        self._side = vision.image_size
        if self.settings.size != {"height": self._side, "width": self._side}:
            refuse("the image processor's size", self.settings.size)
        self.piece_rows, self._row_width = (
            config.mm_tokens_per_image,
            config.text_config.hidden_size,
        )
        self.patches_per_row = (self._side // vision.patch_size) ** 2 // self.piece_rows
        with torch.device("meta"):
            self._vision = SiglipVisionModel(vision)
            projector = Gemma3MultiModalProjector(config)
        setup.load(self._vision, "vision_tower.vision_model.", "vision_tower.")
        setup.load(projector, "multi_modal_projector.")
        self._patches, self._cell = projector.patches_per_image, projector.kernel_size  # a side
        self._projector = _as_modules(projector, vision.layer_norm_eps)
        if self._vision.use_head:  # nothing reads its result
            self._vision.use_head = False
            del self._vision.head
        super().__init__(setup, self._vision, self._projector)

    def describe(self, item: MediaItem) -> Layout:
        _, crops = self._plan(item)
        text = one = f"\n\n{_START_TOKEN}{_ROW_TOKEN * self.piece_rows}{_END_TOKEN}\n\n"
        if crops:
            text = (
                f"Here is the original image {one} and here are some crops to help you see better "
            )
            text += " ".join([one] * len(crops))
        pieces = (self.piece_rows,) * (1 + len(crops))
        return Layout(_START_TOKEN, text, _ROW_TOKEN, self._row_width, pieces, bidirectional=True)

    def prepare(self, item: MediaItem, first_piece: int = 0) -> Iterator[Pixels]:
        picture, crops = self._plan(item)
        square, resample = (self._side, self._side), self.settings.resample
        whole = picture.resized(picture.size if crops else square, resample)
        views = [whole.resize(square, resample)]
        views += [whole.crop(box).resize(square, resample) for box in crops]
        return iter([np.asarray(view) for view in views[first_piece:]])

    @torch.inference_mode()
    def compute(self, *pieces: Pixels) -> Tensor:
        pixels = self.settings.normalised(np.stack(pieces), self._device)
        states = self._vision(pixels).last_hidden_state
        sums = cell_sums(states.unflatten(1, (self._patches, -1)), self._cell)
        rows: Tensor = self._projector(sums / self._cell**2)
        return rows

    def largest_piece(self) -> Pixels:
        return blank(self._side, self._side)

    def check_options(self, options: dict[str, Any]) -> None:
        read_options(options, Gemma3Options)

    def _plan(self, item: MediaItem) -> tuple[Picture, list[Box]]:
        scan = self._options(item, Gemma3Options).do_pan_and_scan
        if scan is None:
            scan = self.settings.do_pan_and_scan
        picture = Picture(item.data, self._max_pixels)
        return picture, self.settings.crops(picture.size) if scan and not item.low_detail else []


def _as_modules(projector: Any, eps: float) -> nn.Module:
    """Its norm and its product, in the forms that the kernels stand in for."""
    matrix = projector.mm_input_projection_weight
    inputs, outputs = matrix.shape
    with torch.device("meta"):
        norm, linear = nn.RMSNorm(inputs, eps), nn.Linear(inputs, outputs, bias=False)
    norm.weight = nn.Parameter(1 + projector.mm_soft_emb_norm.weight.float())
    linear.weight = nn.Parameter(matrix.T)
    return nn.Sequential(norm, linear).requires_grad_(False)
