"""Tells a file's format from its first bytes, so that it can be routed, or refused by name.

Libraries for this (filetype, puremagic) miss MPEG-TS, and take a text that begins "ID3" for an MP3.
"""

import re
from pathlib import Path
from typing import NamedTuple

from splitserve.protocol.records import Audio, Image, Media, Video

HEAD_BYTES = 1024
PAGED_FORMATS = ("PDF", "TIFF")
DEFAULT_DPI = 150  # that a PDF's pages are drawn at


class FileFormat(NamedTuple):
    name: str
    kind: type[Media] | None  # what it mostly holds
    signature: bytes  # a pattern for the start of the file
    demuxer: str | None = None  # FFmpeg's, where only the streams tell video from audio


_BRAND = rb"\0\0\0.ftyp(?:....){0,10}?"
_XML_PROLOG = rb"(?:\xef\xbb\xbf)?\s*(?:<[?!].*)?"
_FORMATS = (  # the first that matches counts
    FileFormat("JPEG", Image, rb"\xff\xd8\xff"),
    FileFormat("PNG", Image, rb"\x89PNG"),
    FileFormat("WebP", Image, rb"RIFF....WEBP"),
    FileFormat("GIF", Image, rb"GIF8[79]a"),
    FileFormat("Canon raw", Image, rb"....ftypcrx "),
    FileFormat("TIFF", Image, rb"II[*+]\0|MM\0[*+]"),
    FileFormat("BMP", Image, rb"BM....\0\0\0\0"),
    FileFormat("AVIF", Image, _BRAND + rb"avi[fs]"),
    FileFormat("HEIC", Image, _BRAND + rb"(?:hei[cx]|m[is]f1)"),
    FileFormat("JPEG 2000", Image, rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51"),
    FileFormat("ICO", Image, rb"\0\0\x01\0[^\0]\0"),
    FileFormat("PNM", Image, rb"P[1-6]\s+(?:#[^\n]*\n\s*)*\d+\s+\d+\s"),
    FileFormat("JPEG XL", Image, rb"\0\0\0\x0cJXL |\xff\x0a"),
    FileFormat("JPEG XR", Image, rb"II\xbc\x01"),
    FileFormat("PDF", None, rb"[\s\x20-\x7e\xef\xbb\xbf]*?%PDF-\d"),  # mail puts text in front
    FileFormat("HTML", None, rb"(?i)(?:\xef\xbb\xbf)?\s*(?:<!doctype html|<html)"),
    FileFormat("SVG", Image, _XML_PROLOG + rb"<(?:!DOCTYPE )?svg[\s>/:]"),
    FileFormat("PostScript", Image, rb"%!PS|\xc5\xd0\xd3\xc6"),
    FileFormat("Windows metafile", Image, rb"\xd7\xcd\xc6\x9a|\x01\0\0\0.{36} EMF"),
    FileFormat("Photoshop", Image, rb"8BPS\0"),
    FileFormat("GIMP", Image, rb"gimp xcf "),
    FileFormat("OpenEXR", Image, rb"v/1\x01"),
    FileFormat("Radiance HDR", Image, rb"#\?(?:RADIANCE|RGBE)"),
    FileFormat("DICOM", Image, rb".{128}DICM\x02\0"),
    FileFormat("DjVu", Image, rb"AT&TFORM"),
    FileFormat("DDS", Image, rb"DDS \x7c\0"),
    FileFormat("QOI", Image, rb"qoif\0"),
    FileFormat("ICNS", Image, rb"icns\0"),
    FileFormat("PCX", Image, rb"\x0a[\0\x02-\x05]\x01[\x01\x02\x04\x08]"),
    FileFormat("TGA", Image, rb".[\0\x01][\x01-\x03\x09-\x0b]\0\0...\0\0\0\0....[\x08\x10\x18 ]"),
    FileFormat("MP4", Audio, rb"....ftypM4[AB] ", "mov"),
    FileFormat("MP4", Video, rb"\0...(?:ftyp|wide|free|skip)|....(?:moov|mdat)", "mov"),
    FileFormat("Matroska", Video, rb"\x1aE\xdf\xa3", "matroska"),
    FileFormat("AVI", Video, rb"RIFF....AVI ", "avi"),
    FileFormat("ASF", Video, rb"0&\xb2u\x8ef\xcf\x11", "asf"),
    # Packets of 188 bytes, or a camcorder's of 192. No text has such a first header.
    FileFormat("MPEG-TS", Video, rb"(?=G.{0,2}[\0-\x08\x10-\x1f])(?:G.{187}){3}", "mpegts"),
    FileFormat("MPEG-TS", Video, rb"(?=....G.{0,2}[\0-\x08\x10-\x1f])(?:....G.{187}){3}", "mpegts"),
    FileFormat("MPEG-PS", Video, rb"\0\0\x01\xba"),
    FileFormat("FLV", Video, rb"FLV\x01"),
    FileFormat("MXF", Video, rb"\x06\x0e\x2b\x34\x02\x05"),
    FileFormat("RealMedia", Video, rb"\.RMF\0"),
    FileFormat("Y4M", Video, rb"YUV4MPEG2 W"),
    FileFormat("raw H.264 or HEVC", Video, rb"\0\0\0\x01[\x09\x27\x40\x46\x67]"),
    FileFormat("Ogg", Audio, rb"OggS\0", "ogg"),
    FileFormat("WAV", Audio, rb"(?:RIFF|RF64)....WAVE"),
    FileFormat("FLAC", Audio, rb"fLaC"),
    FileFormat("MP3", Audio, rb"ID3[\x02-\x04]\0|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]"),
    FileFormat("AAC", Audio, rb"\xff[\xf1\xf9]"),
    FileFormat("AIFF", Audio, rb"FORM....AIF[FC]"),
    FileFormat("CAF", Audio, rb"caff\0\x01"),
    FileFormat("AMR", Audio, rb"#!AMR"),
    FileFormat("AU", Audio, rb"\.snd\0"),
    FileFormat("Wave64", Audio, rb"riff\x2e\x91\xcf\x11"),
    FileFormat("WavPack", Audio, rb"wvpk...\0"),
    FileFormat("MIDI", Audio, rb"MThd\0"),
    FileFormat("ZIP", None, rb"PK\x03\x04"),
    FileFormat("gzip", None, rb"\x1f\x8b\x08"),
)


def identify(data: bytes) -> FileFormat | None:
    """The format that `data` starts as, in its first `HEAD_BYTES`. The rest may be damaged."""
    head = data[:HEAD_BYTES]
    return next((each for each in _FORMATS if re.match(each.signature, head, re.DOTALL)), None)


def head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def format_name(data: bytes) -> str | None:
    found = identify(data)
    return found.name if found else None
