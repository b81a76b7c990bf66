"""Gemma 4: a picture keeps its shape within a budget of rows, each the mean of some patches."""

import math
from collections.abc import Iterator
from typing import Any, Literal, get_args

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor, nn
from transformers.models.gemma4.configuration_gemma4 import Gemma4Config
from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder, Gemma4VisionModel

from encoder_service.families.adapter import Adapter, Setup, read_options
from encoder_service.families.configs import read_config, refuse
from encoder_service.families.pixels import Colour, Pixels, PixelSettings, blank
from encoder_service.media.picture import Picture, Size, library_versions
from encoder_service.tower import axial_angles, cell_sums
from shared.model.activations import BY_CONFIG_NAME
from shared.model.layout import Layout, MediaItem
from splitserve.protocol.errors import InvalidRequestError

Budget = Literal[70, 140, 280, 560, 1120]  # the model was trained on these

_BUDGETS: tuple[int, ...] = get_args(Budget)
_START_TOKEN, _ROW_TOKEN, _END_TOKEN = "<|image>", "<|image|>", "<image|>"


class Gemma4Options(Struct, frozen=True):
    max_soft_tokens: Budget | None = None


class Gemma4Preprocessing(PixelSettings, frozen=True):
    do_normalize: bool = False
    image_mean: Colour = (0.0, 0.0, 0.0)
    image_std: Colour = (1.0, 1.0, 1.0)
    patch_size: int = 16
    pooling_kernel_size: int = 3
    max_soft_tokens: Budget = 280

    @property
    def cell(self) -> int:
        """The side of one row's square, in pixels."""
        return self.patch_size * self.pooling_kernel_size

    def grid(self, size: Size, budget: int) -> Size:
        """The most cells, across and down, that keep a picture's shape."""
        scale = math.sqrt(budget * self.cell**2 / (size[0] * size[1]))
        across, down = (int(scale * side / self.cell) for side in size)
        if across and down:
            return across, down
        line = min(max(size) // min(size), budget)
        return (line, 1) if across else (1, line)


class Gemma4(Adapter[Pixels]):
    kinds = ("image",)

    def __init__(self, setup: Setup) -> None:
        self.settings = setup.read_processor("image_processor", Gemma4Preprocessing)
        self.preprocessing = f"{self.settings} {library_versions()}"
        config = read_config(setup.checkpoint.config, Gemma4Config)
        self._config = vision = config.vision_config
        if vision is None:
            refuse("vision_config", None)
        for name in "patch_size", "pooling_kernel_size":
            if getattr(self.settings, name) != getattr(vision, name):
                refuse(f"the image processor's {name}", getattr(self.settings, name))
        longest = vision.position_embedding_size // vision.pooling_kernel_size  # line of cells
        for name, implemented in {
            "hidden_activation": vision.hidden_activation in BY_CONFIG_NAME,
            "num_key_value_heads": vision.num_key_value_heads == vision.num_attention_heads,
            "head_dim": vision.head_dim % 4 == 0,
            "rope_parameters": vision.rope_parameters["rope_type"] == "axial",
            "position_embedding_size": longest >= self.settings.max_soft_tokens,
        }.items():
            if not implemented:
                refuse(f"vision_config.{name}", getattr(vision, name))
        self.piece_rows = max(budget for budget in _BUDGETS if budget <= longest)
        self.patches_per_row = vision.pooling_kernel_size**2
        self._ops, self._row_width = setup.ops, config.text_config.hidden_size
        self._bidirectional = config.text_config.use_bidirectional_attention == "vision"
        with torch.device("meta"):
            self._vision: Any = Gemma4VisionModel(vision)
            embedder = Gemma4MultimodalEmbedder(vision, config.text_config)
        del self._vision.encoder.rotary_emb
        setup.load(self._vision, "vision_tower.")
        setup.load(embedder, "embed_vision.")
        norm = nn.RMSNorm(vision.hidden_size, vision.rms_norm_eps).requires_grad_(False)  # of ones
        self._projector = nn.Sequential(norm, embedder.embedding_projection)
        super().__init__(setup, self._vision, self._projector)

    def describe(self, item: MediaItem) -> Layout:
        rows = math.prod(self._plan(item)[1])
        text = f"{_START_TOKEN}{_ROW_TOKEN * rows}{_END_TOKEN}"
        return Layout(_ROW_TOKEN, text, _ROW_TOKEN, self._row_width, (rows,), self._bidirectional)

    def prepare(self, item: MediaItem, first_piece: int = 0) -> Iterator[Pixels]:
        (picture, (across, down)), cell = self._plan(item), self.settings.cell
        image = picture.resized((across * cell, down * cell), self.settings.resample)
        return iter([np.asarray(image)])

    def patches(self, pixels: Pixels) -> Tensor:
        """[patch, its pixels' channels], in reading order."""
        side = self.settings.patch_size
        planes = self.settings.normalised(pixels, self._device)
        cut = planes.unfold(1, side, side).unfold(2, side, side)
        return cut.permute(1, 2, 3, 4, 0).flatten(2).flatten(0, 1)

    @torch.inference_mode()
    def compute(self, *pieces: Pixels) -> Tensor:
        side, embedder = self.settings.patch_size, self._vision.patch_embedder
        shapes = [(len(pixels) // side, pixels.shape[1] // side) for pixels in pieces]
        places = np.concatenate([np.indices(shape)[::-1].reshape(2, -1) for shape in shapes], 1)
        positions = torch.tensor(places, dtype=torch.int32, device=self._device)  # [x and y, patch]
        (x, y), (across, down) = positions, embedder.position_embedding_table
        states = embedder.input_proj(2 * (torch.cat(list(map(self.patches, pieces))) - 0.5))
        states += across[x] + down[y]
        lengths, theta = tuple(map(math.prod, shapes)), self._config.rope_parameters["rope_theta"]
        angles = axial_angles(self._ops, positions, self._config.head_dim, theta)
        for layer in self._vision.encoder.layers:
            layer(states, lengths, *angles)
        grids = zip(states.split(lengths), shapes, strict=True)
        return self._rows([own.unflatten(0, shape) for own, shape in grids])

    def largest_piece(self) -> Pixels:
        return blank(self.settings.cell, self.settings.cell * self.piece_rows)

    def check_options(self, options: dict[str, Any]) -> None:
        self._budget(read_options(options, Gemma4Options))

    def _budget(self, options: Gemma4Options) -> int:
        budget = options.max_soft_tokens or self.settings.max_soft_tokens
        if budget > self.piece_rows:
            raise InvalidRequestError(
                f"max_soft_tokens is {budget}, but this model takes at most {self.piece_rows}."
            )
        return budget

    def _plan(self, item: MediaItem) -> tuple[Picture, Size]:
        budget = self._budget(self._options(item, Gemma4Options))
        picture = Picture(item.data, self._max_pixels)
        return picture, self.settings.grid(picture.size, _BUDGETS[0] if item.low_detail else budget)

    def _rows(self, pictures: list[Tensor]) -> Tensor:
        """From each one's [y, x, width]."""
        side, vision = self.settings.pooling_kernel_size, self._vision
        sums = torch.cat([cell_sums(states, side) for states in pictures])
        pooled = sums * (math.sqrt(self._config.hidden_size) / side**2)
        if self._config.standardize:
            pooled = (pooled - vision.std_bias) * vision.std_scale
        rows: Tensor = self._projector(pooled)
        return rows
