"""Every depth, colour space and form of transparency, brought to 8-bit sRGB."""

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, ICCPROFILE, PHOTOMETRIC_INTERPRETATION

from encoder_service.media.profiles import cicp_table, icc_transform

_WHITE_IS_ZERO = 0


class SrgbConverter:
    """Converts any crop of one loaded picture: to RGBA if the picture has transparency, or RGB."""

    def __init__(self, image: Image.Image) -> None:
        tiff_tags = getattr(image, "tag_v2", {})
        self._white = _white_level(image) if image.mode.startswith(("I", "F")) else None
        self._inverted = tiff_tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
        # A TIFF's `info` may still hold the profile of its preview.
        profile = tiff_tags.get(ICCPROFILE) if tiff_tags else image.info.get("icc_profile")
        is_gray = Image.getmodebase(image.mode) == "L"
        mode = "CMYK" if image.mode == "CMYK" else "L" if is_gray else "RGB"
        self._transform = icc_transform(profile, mode) if profile and image.mode != "LAB" else None
        nclx = image.info.get("nclx_profile")  # a HEIC's, in place of a profile
        self._table = nclx and cicp_table(nclx["color_primaries"], nclx["transfer_characteristics"])

    def __call__(self, crop: Image.Image) -> Image.Image:
        if self._white:
            crop = self._from_deep_gray(crop, self._white)
        alpha = None
        if crop.has_transparency_data:
            crop = crop.convert("RGBA")
            alpha = crop.getchannel("A")
        if self._transform:
            crop = self._transform.apply(crop.convert(self._transform.input_mode))
        elif crop.mode != "RGB":
            crop = crop.convert("RGB")
        if self._table:
            crop = crop.filter(self._table)
        if alpha:
            crop.putalpha(alpha)
        return crop

    def _from_deep_gray(self, crop: Image.Image, white: float) -> Image.Image:
        """Pillow's own conversion clips at 255, which turns a 16-bit scan white."""
        values = np.asarray(crop)
        share = np.nan_to_num(values.astype(np.float32)).clip(0, white) / white
        levels = np.rint(255 * (1 - share if self._inverted else share))
        gray = Image.fromarray(levels.astype(np.uint8))
        if "transparency" in crop.info:
            gray.putalpha(Image.fromarray(values != crop.info["transparency"]))
        return gray


def _white_level(image: Image.Image) -> float:
    if image.mode.startswith("I;16"):
        return float(2 ** getattr(image, "tag_v2", {}).get(BITSPERSAMPLE, (16,))[0] - 1)
    if image.format == "PPM" and image.mode == "I":
        return 65535.0
    # Signed, 32-bit and floating-point samples have no agreed range: take the least that fits.
    brightest = float(np.nan_to_num(np.float32(image.getextrema()[1])))  # type: ignore[arg-type]
    return next((level for level in (1.0, 255.0, 65535.0) if brightest <= level), brightest)
