"""Small PDFs and TIFFs."""

import zlib

from tests.support.pictures import drawing, saved

# Paints a letter-sized page over and over: minutes of work in a few hundred bytes.
HEAVY_PAGE = b"0 0 m 612 9 l 600 792 l 9 780 l f\n" * 300_000
_LOCK = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <%s> /U <%s> >>" % ((b"ab" * 32,) * 2)


def words(text, font=b"/Sans"):
    """A page's content."""
    return b"BT %s 14 Tf 4 20 Td (%s) Tj ET" % (font, text.encode())


def pdf(*pages, size=(72, 48), locked=False):
    """Each page is its content stream, or that and a size of its own, in points."""
    fonts = b"/Sans << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>"
    kids = b" ".join(b"%d 0 R" % (3 + 2 * index) for index in range(len(pages)))
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R >>",
        b"<< /Type /Pages /Count %d /Kids [%s] >>" % (len(pages), kids),
    ]
    for page in pages:
        content, box = page if isinstance(page, tuple) else (page, size)
        packed = zlib.compress(content)
        objects += [
            b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 %d %d] /Contents %d 0 R "
            b"/Resources << /Font << %s >> >> >>" % (*box, len(objects) + 2, fonts),
            b"<< /Filter /FlateDecode /Length %d >>\nstream\n%s\nendstream" % (len(packed), packed),
        ]
    file, table = bytearray(b"%PDF-1.4\n"), [b"0000000000 65535 f \n"]
    for number, body in enumerate(objects, 1):
        table.append(b"%010d 00000 n \n" % len(file))
        file += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    trailer = b"<< /Size %d /Root 1 0 R %s >>" % (len(table), _LOCK if locked else b"")
    ending = b"xref\n0 %d\n%strailer\n%s\nstartxref\n%d\n%%%%EOF\n"
    return bytes(file + ending % (len(table), b"".join(table), trailer, len(file)))


def report(pages):
    return pdf(*(words(f"Page {number}") for number in range(1, pages + 1)))


def tiff(*seeds, **options):
    first, *rest = map(drawing, seeds)
    return saved(first, "TIFF", save_all=True, append_images=rest, **options)
