"""Prompts and photos that no server has seen, and that are the same for every server."""

import base64
import io
import random
from dataclasses import dataclass, field
from typing import Any

from PIL import Image, ImageDraw, ImageFilter

Content = list[dict[str, Any]]
"""The parts of one user message, in OpenAI's form."""

PHOTO_SIDE = 512

# Common enough to be one token each in any English vocabulary, so words count tokens.
_WORDS = """
air animal answer book box boy car child city class color country day door earth end eye face
family farm father field fire fish food foot friend game girl ground group hand head home horse
hour house idea island king land letter life light line list machine man map money moon morning
mother music name night number order page paper part people picture place plan plant point power
question rain river road rock room school sea ship song sound space star state stone story street
sun table time town tree voice war water week wind window wood word work world year
"""
_VOCABULARY = tuple(_WORDS.split())


@dataclass
class FreshInputs:
    """A source of fresh inputs. Two sources with one seed give the same ones."""

    seed: str
    _random: random.Random = field(init=False)

    def __post_init__(self) -> None:
        self._random = random.Random(self.seed)

    def words(self, count: int) -> str:
        return " ".join(self._random.choices(_VOCABULARY, k=count))

    def text(self, words: int) -> Content:
        return [{"type": "text", "text": self.words(words)}]

    def photo(self, detail: str | None = None) -> Content:
        image = {"url": "data:image/jpeg;base64," + base64.b64encode(self._jpeg()).decode()}
        if detail:
            image["detail"] = detail
        return [{"type": "image_url", "image_url": image}]

    def _jpeg(self) -> bytes:
        """Soft shapes under grain, which compress about as a photograph does."""
        size = (PHOTO_SIDE, PHOTO_SIDE)
        image = Image.new("RGB", size, tuple(self._random.randbytes(3)))
        draw = ImageDraw.Draw(image)
        for _ in range(40):
            centre = (self._random.randrange(PHOTO_SIDE), self._random.randrange(PHOTO_SIDE))
            draw.circle(centre, self._random.randrange(10, 90), tuple(self._random.randbytes(3)))
        grain = Image.frombytes("RGB", size, self._random.randbytes(3 * PHOTO_SIDE**2))
        file = io.BytesIO()
        Image.blend(image.filter(ImageFilter.BoxBlur(2)), grain, 0.08).save(
            file, "JPEG", quality=90
        )
        return file.getvalue()
