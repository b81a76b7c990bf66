"""LLaVA 1.5: CLIP sees the square in the middle of a picture, and each patch is a row."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from transformers.models.clip.modeling_clip import CLIPVisionModel
from transformers.models.llava.configuration_llava import LlavaConfig
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

from encoder_service.families.adapter import Adapter, NoOptions, Setup
from encoder_service.families.configs import check_projector, read_config, refuse
from encoder_service.families.pixels import (
    CLIP_MEAN,
    CLIP_STD,
    Colour,
    Pixels,
    PixelSettings,
    blank,
    check_aspect,
)
from encoder_service.media.picture import Picture, library_versions
from shared.model.layout import Layout, MediaItem

_ROW_TOKEN = "<image>"


class LlavaPreprocessing(PixelSettings, frozen=True):
    image_mean: Colour = CLIP_MEAN
    image_std: Colour = CLIP_STD
    size: int | dict[str, int] = 224
    crop_size: int | dict[str, int] = 224
    do_center_crop: bool = True
    do_pad: bool = False

    def check(self, side: int) -> None:
        """Refuse all but scaling the shorter side to the tower's, and cropping the other."""
        for name, *implemented in (
            ("size", side, {"shortest_edge": side}),
            ("crop_size", side, {"height": side, "width": side}),
            ("do_center_crop", True),
            ("do_pad", False),
        ):
            if getattr(self, name) not in implemented:
                refuse(f"the image processor's {name}", getattr(self, name))


class Llava(Adapter[Pixels]):
    kinds = ("image",)
    patches_per_row = 1

    def __init__(self, setup: Setup) -> None:
        self.settings = setup.read_processor("image_processor", LlavaPreprocessing)
        self.preprocessing = f"{self.settings} {library_versions()}"
        config = read_config(setup.checkpoint.config, LlavaConfig)
        vision, layer = config.vision_config, config.vision_feature_layer
        if vision.model_type != "clip_vision_model":
            refuse("vision_config.model_type", vision.model_type)
        check_projector(config)
        depths = range(vision.num_hidden_layers + 1)
        if not isinstance(layer, int) or not -len(depths) <= layer < len(depths):
            refuse("vision_feature_layer", layer)
        self._side = vision.image_size
        self.settings.check(self._side)
        keeps_class_row = config.vision_feature_select_strategy == "full"
        self.piece_rows = (self._side // vision.patch_size) ** 2 + keeps_class_row
        self._row_width = config.text_config.hidden_size
        with torch.device("meta"):
            self._vision = CLIPVisionModel(vision)
            self._projector = LlavaMultiModalProjector(config)
        setup.load(self._vision, "vision_tower.vision_model.", "vision_tower.")
        setup.load(self._projector, "multi_modal_projector.")
        del self._vision.encoder.layers[depths[layer] :]
        super().__init__(setup, self._vision, self._projector)

    def describe(self, item: MediaItem) -> Layout:
        self._open(item)
        text = _ROW_TOKEN * self.piece_rows
        return Layout(_ROW_TOKEN, text, _ROW_TOKEN, self._row_width, (self.piece_rows,))

    def prepare(self, item: MediaItem, first_piece: int = 0) -> Iterator[Pixels]:
        picture, side = self._open(item), self._side
        width, height = (int(side * length / min(picture.size)) for length in picture.size)
        left, top = (width - side) // 2, (height - side) // 2
        image = picture.resized((width, height), self.settings.resample)
        return iter([np.asarray(image.crop((left, top, left + side, top + side)))])

    @torch.inference_mode()
    def compute(self, *pieces: Pixels) -> Tensor:
        pixels = self.settings.normalised(np.stack(pieces), self._device)
        states = self._vision(pixels).last_hidden_state
        rows: Tensor = self._projector(states[:, -self.piece_rows :])
        return rows.flatten(0, 1)

    def largest_piece(self) -> Pixels:
        return blank(self._side, self._side)

    def _open(self, item: MediaItem) -> Picture:
        self._options(item, NoOptions)
        picture = Picture(item.data, self._max_pixels)
        check_aspect(picture.size)
        return picture
