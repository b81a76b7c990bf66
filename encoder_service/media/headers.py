"""What a picture's file says about it, read without decoding a pixel."""

from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IMAGELENGTH, IMAGEWIDTH, TiffImageFile

from splitserve.pages import NOT_A_PAGE
from splitserve.protocol.errors import InvalidRequestError

SEND_AS_DOCUMENT = "send it as a document (a `file` part), or send each page as a picture"

_MOST_TIFF_IMAGES = 64
# Below this range, unequal resolutions are rounding. Above it they are a writer's mistake.
_LEAST_STRETCH, _MOST_STRETCH = 1.02, 4.5


def seek_only_page(image: Image.Image) -> None:
    """Go to a TIFF's one page, past any previews and masks. Refuse a file of several."""
    assert isinstance(image, TiffImageFile)
    pages: list[int] = []
    for index in range(_MOST_TIFF_IMAGES):
        try:
            image.seek(index)
        except EOFError:
            image.seek(pages[0] if pages else 0)
            return
        if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & NOT_A_PAGE:
            pages.append(index)
        if len(pages) > 1:
            break
    raise InvalidRequestError(f"The file is a multi-page TIFF; {SEND_AS_DOCUMENT}.")


def stored_size(image: Image.Image) -> tuple[int, int]:
    """Width and height before the orientation is applied."""
    if isinstance(image, TiffImageFile):
        return image.tag_v2[IMAGEWIDTH], image.tag_v2[IMAGELENGTH]
    return image.size


def size_in_square_pixels(image: Image.Image) -> tuple[int, int]:
    """`stored_size`, stretched along the side of lower resolution, as a fax needs."""
    width, height = stored_size(image)
    info = image.info
    resolution = info.get("dpi") or info.get("resolution") or info.get("aspect") or (1, 1)
    try:
        across, down = map(float, resolution)
        if _LEAST_STRETCH <= across / down <= _MOST_STRETCH:
            return width, round(height * across / down)
        if _LEAST_STRETCH <= down / across <= _MOST_STRETCH:
            return round(width * down / across), height
    except (TypeError, ValueError, ZeroDivisionError):
        pass  # as good as no resolution
    return width, height


def orientation(image: Image.Image) -> int:
    """The EXIF orientation, from 1 to 8. libheif has applied a HEIC's already, and reports 1."""
    try:
        # PNG's own `getexif` would decode the picture.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except Exception:  # viewers show a picture whose metadata is damaged, and so do we
        return 1
    return int(value) if value in range(1, 9) else 1
