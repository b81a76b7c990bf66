"""The process that draws one file: `python -P -m THIS_MODULE PIXELS PAGE_SECONDS MEMORY_BYTES`.

It reads the file from its input, and writes a frame for each page. Past a cap it dies, and its
signal tells which cap it was.
"""

import re
import resource
import signal
import struct
import sys

from splitserve.pages import PagedFile
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.file_formats import format_name

# The file's page count, and the size of the picture that follows. With a count of 0, what follows
# is why the file is refused.
FRAME = struct.Struct(">IQ")

_PDF_ENDS = (b"trailer", b"startxref", b"%%EOF")
_PDF_OBJECT = re.compile(rb"\d\s+obj\b")


def _pdf_is_cut_short(data: bytes) -> bool:
    """PDFium would repair it without a word, and leave blank what is missing."""
    end = max(map(data.rfind, _PDF_ENDS))
    return end < 0 or _PDF_OBJECT.search(data, end) is not None


def _draw(data: bytes, max_pixels: int, page_seconds: float) -> None:
    signal.setitimer(signal.ITIMER_PROF, page_seconds)
    if format_name(data) == "PDF" and _pdf_is_cut_short(data):
        raise InvalidRequestError("The PDF is cut short; send an intact copy.")
    with PagedFile(data, max_pixels) as file:
        if not file.page_count:
            _write(1, data)
        for page in range(1, file.page_count + 1):
            signal.setitimer(signal.ITIMER_PROF, page_seconds)
            _write(file.page_count, file.draw(page))


def _write(page_count: int, payload: bytes) -> None:
    sys.stdout.buffer.write(FRAME.pack(page_count, len(payload)))
    sys.stdout.buffer.write(payload)
    sys.stdout.buffer.flush()


def main(max_pixels: str, page_seconds: str, memory_bytes: str) -> None:
    data = sys.stdin.buffer.read()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (int(memory_bytes) + len(data),) * 2)
    try:
        _draw(data, int(max_pixels), float(page_seconds))
    except InvalidRequestError as error:
        _write(0, str(error).encode(errors="replace"))


if __name__ == "__main__":
    main(*sys.argv[1:])
