"""Seeded pictures."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def drawing(seed, size=(96, 64)):
    """An RGB image of coloured patches under fine noise, unlike any turn or mirror of itself."""
    random = np.random.default_rng(seed)
    patches = Image.fromarray(random.integers(0, 224, (5, 5, 3), dtype=np.uint8))
    base = np.asarray(patches.resize(size, Image.Resampling.NEAREST))
    return Image.fromarray(base + random.integers(0, 32, base.shape, dtype=np.uint8))


def receipt(prices):
    """The bytes of a picture of a till receipt, with a line for each item and its price."""
    image, font = Image.new("RGB", (512, 512), "white"), ImageFont.load_default(36)
    draw = ImageDraw.Draw(image)
    draw.text((256, 40), "CORNER CAFE", "black", font, anchor="mt")
    for line, (item, price) in enumerate(prices.items()):
        draw.text((50, 140 + 70 * line), item, "black", font)
        draw.text((462, 140 + 70 * line), f"${price}", "black", font, anchor="ra")
    return saved(image)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def picture(seed, size=(96, 64), format="PNG"):
    """The bytes of a picture file of `size` (width, height)."""
    return saved(drawing(seed, size), format)
