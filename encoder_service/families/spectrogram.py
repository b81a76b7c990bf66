"""Whisper's log-mel spectrogram.

transformers takes it from MKL's transform, a matrix product and torch's logarithm, and each of
those follows the CPU. NumPy's transform has one form for all CPUs, and the sums here one order.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from shared.model.elementary import exp, log

_HIGHEST_HZ = 8000.0
_SILENCE = 1e-10  # of power
_DECADES = 8  # of power below the loudest, at which all that is quieter is held
# Slaney's mel scale is linear up to a knee, and logarithmic from there.
_KNEE_HZ, _KNEE_MEL, _LOG_STEP = 1000.0, 15.0, log(6.4) / 27


class LogMelSpectrogram:
    def __init__(self, rate: int, frame_length: int, hop: int, bins: int) -> None:
        self._hop = hop
        turns = (math.tau * index / frame_length for index in range(frame_length))
        self._hann = np.array([0.5 - 0.5 * math.cos(turn) for turn in turns])
        self._filters = _mel_filters(np.linspace(0, rate // 2, frame_length // 2 + 1), bins)

    def __call__(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        """[mel bin, frame], with a frame around the start of each whole hop."""
        length = len(self._hann)
        padded = np.pad(samples, length // 2, "reflect")
        spectrum = np.fft.rfft(sliding_window_view(padded, length)[:: self._hop][:-1] * self._hann)
        power = np.ascontiguousarray((np.square(spectrum.real) + np.square(spectrum.imag)).T)
        mel = np.zeros((len(self._filters), len(spectrum)))
        for own, frequency in zip(*self._filters.nonzero(), strict=True):
            mel[own] += self._filters[own, frequency] * power[frequency]
        decades = log(mel.clip(_SILENCE)) / log(10.0)
        features: NDArray[np.float64] = (decades.clip(decades.max() - _DECADES) + 4) / 4
        return features.astype(np.float32)


def _mel_filters(hertz: NDArray[np.float64], bins: int) -> NDArray[np.float64]:
    """[mel bin, frequency]: triangles of equal area, evenly spaced on the mel scale."""
    mels = np.linspace(0, _KNEE_MEL + log(_HIGHEST_HZ / _KNEE_HZ) / _LOG_STEP, bins + 2)[:, None]
    edges = _KNEE_HZ * np.where(
        mels < _KNEE_MEL, mels / _KNEE_MEL, exp((mels - _KNEE_MEL) * _LOG_STEP)
    )
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    heights = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle))
    return np.asarray(heights.clip(0) * 2 / (high - low))
