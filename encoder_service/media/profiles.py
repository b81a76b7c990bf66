"""From the colour space that a file names to sRGB, which is what models were trained on."""

import functools
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms
from PIL.ImageFilter import Color3DLUT

from shared.model.elementary import exp, power

Floats = NDArray[np.float64]

_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # by a profile's colour space
_ROUNDING = 2  # levels, by which the many sRGB profiles differ

# Video and HEIC name their colour space by the numbers of ITU-T H.273.
_BT709, _BT2020, _DISPLAY_P3 = 1, 9, 12
_SRGB_CURVE, _PQ, _HLG = 13, 16, 18
_PRIMARIES = {  # x and y of red, green and blue
    _BT709: ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06)),
    _BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    _DISPLAY_P3: ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06)),
}
_D65 = (0.3127, 0.3290)
_WHITE_NITS = 203  # of paper in HDR, by ITU-R BT.2408
_KNEE = 0.7  # of white's light; what is brighter is compressed
_TABLE_SIDE = 65


def icc_transform(profile: Any, mode: str) -> ImageCms.ImageCmsTransform | None:
    """From pixels in `mode` to sRGB. None for a profile that is sRGB, damaged or for other modes.

    Viewers show a picture with a useless profile as if it had none, and so do we.
    """
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if _MODES.get(source.profile.xcolor_space) != mode:
            return None
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, TypeError, ValueError, ImageCms.PyCMSError):
        return None
    probe = Image.fromarray(_grid(np.linspace(0, 255, 18)).astype(np.uint8)[None]).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > _ROUNDING else None


def cicp_table(primaries: int, transfer: int) -> Color3DLUT | None:
    """From RGB in HDR or in a wide gamut to sRGB. None for any other, which is near enough."""
    if transfer in (_PQ, _HLG):
        return _table(primaries if primaries in _PRIMARIES else _BT2020, transfer)
    return _table(primaries, _SRGB_CURVE) if primaries in (_BT2020, _DISPLAY_P3) else None


@functools.cache
def _table(primaries: int, transfer: int) -> Color3DLUT:
    """FFmpeg's scaler can tone-map too, but takes seconds to set that up for each clip."""
    to_light = {_SRGB_CURVE: _srgb_light, _PQ: _pq_light, _HLG: _hlg_light}[transfer]
    to_srgb = _product(_inverse(_to_xyz(_BT709)), _to_xyz(primaries))
    light = _product(to_light(np.arange(_TABLE_SIDE) / (_TABLE_SIDE - 1)), to_srgb.T).clip(0)
    if transfer != _SRGB_CURVE:
        light = _tone_mapped(light)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * power(light, 1 / 2.4) - 0.055)
    return Color3DLUT(_TABLE_SIDE, signal.astype(np.float32))


def _grid(levels: Floats) -> Floats:
    """[levels³, 3]: every colour that is made of them, with red changing fastest."""
    return levels[np.indices((len(levels),) * 3).reshape(3, -1).T[:, ::-1]]


def _product(left: Floats, right: Floats) -> Floats:
    """[n, 3] by [3, m]. BLAS would round as the CPU suits it."""
    return np.asarray(left[:, :1] * right[0] + left[:, 1:2] * right[1] + left[:, 2:] * right[2])


def _inverse(matrix: Floats) -> Floats:
    adjugate = np.cross(matrix[[1, 2, 0]], matrix[[2, 0, 1]]).T
    return np.asarray(adjugate / _product(matrix, adjugate)[0, 0])


def _to_xyz(primaries: int) -> Floats:
    *colours, white = ((x / y, 1, (1 - x - y) / y) for x, y in (*_PRIMARIES[primaries], _D65))
    columns = np.array(colours).T
    return np.asarray(columns * _product(np.array([white]), _inverse(columns).T))


def _srgb_light(signal: Floats) -> Floats:
    """Like the next two, it takes one channel's levels and gives the light of their grid."""
    return _grid(np.where(signal <= 0.04045, signal / 12.92, power((signal + 0.055) / 1.055, 2.4)))


def _pq_light(signal: Floats) -> Floats:
    """By ITU-R BT.2100, with white at 1."""
    root = power(signal, 32 / 2523)
    share = power((root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root), 8192 / 1305)
    return _grid(share * 10_000 / _WHITE_NITS)


def _hlg_light(signal: Floats) -> Floats:
    """By ITU-R BT.2100 for a display of 1,000 nits, with white at 1."""
    bright = (exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = _grid(np.where(signal <= 0.5, signal * signal / 3, bright))
    luminance = _product(scene, _to_xyz(_BT2020)[1:2].T)
    return np.asarray(scene * power(luminance, 0.2) * 1000 / _WHITE_NITS)


def _tone_mapped(light: Floats) -> Floats:
    """Unchanged up to the knee, and then by Reinhard's curve, which never quite reaches 1."""
    excess = (light - _KNEE).clip(0) / (1 - _KNEE)
    return np.asarray(light.clip(max=_KNEE) + (1 - _KNEE) * excess / (1 + excess))
