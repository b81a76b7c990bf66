"""Qwen2-Audio: Whisper's encoder hears a clip in windows of 30 seconds, at 25 rows a second."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor, nn
from transformers.models.qwen2_audio.configuration_qwen2_audio import Qwen2AudioConfig
from transformers.models.qwen2_audio.modeling_qwen2_audio import (
    Qwen2AudioEncoder,
    Qwen2AudioMultiModalProjector,
)

from encoder_service.families.adapter import Adapter, NoOptions, Setup
from encoder_service.families.configs import read_config, refuse
from encoder_service.families.spectrogram import LogMelSpectrogram
from encoder_service.media.audio import Samples, decode_audio
from encoder_service.media.container import ffmpeg_versions
from shared.model.layout import Layout, MediaItem

_ROW_TOKEN = "<|AUDIO|>"
_FRAMES_A_ROW = 4  # a convolution halves the spectrogram's frames, and a pooling does so again


class AudioPreprocessing(Struct, frozen=True):
    """The feature extractor's config, with transformers' defaults."""

    feature_size: int = 80
    sampling_rate: int = 16000
    hop_length: int = 160
    chunk_length: int = 30
    n_fft: int = 400
    padding_value: float = 0.0
    dither: float = 0.0


@dataclass(frozen=True)
class Window:
    spectrogram: Tensor  # [1, mel bin, frame], always of the full length
    steps: int  # how many positions of the tower hold the clip; two make a row


class Qwen2Audio(Adapter[Window]):
    kinds = ("audio",)
    patches_per_row = 2

    def __init__(self, setup: Setup) -> None:
        settings = setup.read_processor("feature_extractor", AudioPreprocessing)
        if settings.dither:
            refuse("dither", settings.dither)
        self.preprocessing = f"{settings} {ffmpeg_versions()}"
        self._rate, self._hop = settings.sampling_rate, settings.hop_length
        self._window, self._padding = settings.chunk_length * self._rate, settings.padding_value
        self._spectrogram = LogMelSpectrogram(
            self._rate, settings.n_fft, self._hop, settings.feature_size
        )

        config = read_config(setup.checkpoint.config, Qwen2AudioConfig)
        audio, text = config.audio_config, config.text_config
        if audio.model_type != "qwen2_audio_encoder":
            refuse("audio_config.model_type", audio.model_type)
        if settings.feature_size != audio.num_mel_bins:
            refuse("feature_size", settings.feature_size)
        if self._steps(self._window) != audio.max_source_positions:
            refuse("chunk_length", settings.chunk_length)
        self.piece_rows, self._row_width = audio.max_source_positions // 2, text.hidden_size
        self._longest_s = text.max_position_embeddings * _FRAMES_A_ROW * self._hop / self._rate
        with torch.device("meta"):
            self._tower: Any = Qwen2AudioEncoder(audio)
            self._projector = Qwen2AudioMultiModalProjector(config)
        setup.load(self._tower, "audio_tower.")
        setup.load(self._projector, "multi_modal_projector.")
        self._tower.gelu = nn.GELU()  # transformers calls a function, which no kernel can replace
        super().__init__(setup, self._tower, self._projector)

    def describe(self, item: MediaItem) -> Layout:
        """It decodes the clip, since headers give its length only roughly, or not at all."""
        pieces = tuple(self._steps(len(window)) // 2 for window in self._windows(item))
        return Layout(_ROW_TOKEN, _ROW_TOKEN * sum(pieces), _ROW_TOKEN, self._row_width, pieces)

    def prepare(self, item: MediaItem, first_piece: int = 0) -> Iterator[Window]:
        return map(self._heard, self._windows(item)[first_piece:])

    @torch.inference_mode()
    def compute(self, *pieces: Window) -> Tensor:
        """transformers masks the steps after a clip's end. Here they do not enter the layers."""
        lengths = tuple(piece.steps for piece in pieces)
        states = torch.cat([self._embedded(piece.spectrogram)[: piece.steps] for piece in pieces])
        for layer in self._tower.layers:
            states = layer(states, lengths)
        pooled = torch.cat([(own[:-1:2] + own[1::2]) / 2 for own in states.split(lengths)])
        rows: Tensor = self._projector(self._tower.layer_norm(pooled))
        return rows

    def largest_piece(self) -> Window:
        return self._heard(np.zeros(self._window, np.float32))

    def _embedded(self, spectrogram: Tensor) -> Tensor:
        tower = self._tower
        first = tower.gelu(tower.conv1(spectrogram.to(self._device)).mT)
        states: Tensor = tower.gelu(tower.conv2(first.mT).mT)[0] + tower.embed_positions.weight
        return states

    def _windows(self, item: MediaItem) -> list[Samples]:
        self._options(item, NoOptions)
        samples = decode_audio(item.data, self._rate, self._longest_s)
        windows = np.split(samples, range(self._window, len(samples), self._window))
        # Fewer than three frames would make no row, so silence fills them up.
        windows[-1] = np.pad(windows[-1], (0, max(2 * self._hop + 1 - len(windows[-1]), 0)))
        return windows

    def _steps(self, samples: int) -> int:
        return -(-samples // (2 * self._hop))

    def _heard(self, samples: Samples) -> Window:
        padded = np.pad(samples, (0, self._window - len(samples)), constant_values=self._padding)
        return Window(torch.from_numpy(self._spectrogram(padded))[None], self._steps(len(samples)))
