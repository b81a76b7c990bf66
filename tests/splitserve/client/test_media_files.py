import io

import av
import pillow_heif
import pytest

from splitserve import Audio, Image, InvalidRequestError, Video, load_media
from splitserve.client.documents import kind_of
from tests.support.calls import data_url
from tests.support.clips import audio_file, clip, melody
from tests.support.pictures import drawing, picture, saved


def song_with_cover():
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        cover = container.add_stream("png", width=96, height=64, pix_fmt="rgb24")
        cover.disposition = av.stream.Disposition.attached_pic
        track = container.add_stream("aac", 16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(melody(0, 0.2)[None], "flt", "mono")
        frame.sample_rate, frame.pts = 16000, 0
        container.mux(cover.encode(av.VideoFrame.from_image(drawing(0))))
        container.mux([*track.encode(frame), *track.encode()])
    with av.open(io.BytesIO(file.getvalue())) as written:
        assert written.streams.video
    return file.getvalue()


def heic():
    file = io.BytesIO()
    pillow_heif.from_pillow(drawing(0)).save(file)
    return file.getvalue()


def audio(format, codec):
    return lambda: audio_file(melody(0, 0.2), format=format, codec=codec)


FILES = {
    "mp4": (Video, lambda: clip(0, 2)),
    "mov": (Video, lambda: clip(0, 2, format="mov")),
    "mkv": (Video, lambda: clip(0, 2, format="matroska")),
    "webm": (Video, lambda: clip(0, 2, format="webm", codec="libvpx")),
    "avi": (Video, lambda: clip(0, 2, format="avi", codec="mpeg4")),
    "asf": (Video, lambda: clip(0, 2, format="asf", codec="wmv2")),
    "ts": (Video, lambda: clip(0, 2, format="mpegts")),
    "m2ts": (Video, lambda: clip(0, 2, format="mpegts", muxing={"mpegts_m2ts_mode": "1"})),
    "flv, for the server to name": (Video, lambda: clip(0, 2, format="flv")),
    "half an mp4": (Video, lambda: clip(0, 2)[:100]),
    "wav": (Audio, audio("wav", "pcm_s16le")),
    "flac": (Audio, audio("flac", "flac")),
    "mp3": (Audio, audio("mp3", "libmp3lame")),
    "bare aac": (Audio, audio("adts", "aac")),
    "ogg": (Audio, audio("ogg", "libopus")),
    "m4a": (Audio, audio("ipod", "aac")),
    "mp4 of sound": (Audio, audio("mp4", "aac")),
    "webm of sound": (Audio, audio("webm", "libopus")),
    "mp4 of sound with a cover": (Audio, song_with_cover),
    "wma": (Audio, lambda: audio_file(melody(0, 0.5, 48000), 48000, "asf", "wmav2")),
    "ts of sound": (Audio, audio("mpegts", "aac")),
    "ico": (Image, lambda: picture(0, format="ICO")),
    "animated gif": (Image, lambda: saved(drawing(0), "GIF", append_images=[drawing(1)])),
    "svg, for the server to name": (Image, lambda: b"<svg/>"),
    "heic": (Image, heic),
    "avif": (Image, lambda: picture(0, format="AVIF")),
    "webp": (Image, lambda: picture(0, format="WEBP")),
    "jpeg": (Image, lambda: picture(0, format="JPEG")),
}


@pytest.mark.parametrize(("kind", "make"), FILES.values(), ids=FILES)
def test_the_content_decides_the_kind_whatever_the_name_or_the_declared_type(tmp_path, kind, make):
    data, path = make(), tmp_path / "a.png"
    path.write_bytes(data)
    assert kind_of(path) is kind
    assert [load_media(s, "low") for s in (data, path, data_url(data))] == [kind(data, "low")] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "text", ["", "The free lunch", "#EXTM3U\n#EXTINF:1,\na.mp4", "ID3 tags", "GO\n " * 200]
)
def test_text_is_no_media(tmp_path, text, encoding):
    (tmp_path / "a").write_text(text, encoding)
    assert kind_of(tmp_path / "a") is None


@pytest.mark.parametrize(
    ("url", "kind"),
    [("https://a/b.MKV?c=d.png", Video), ("http://a/b.m4a#t=1", Audio), ("https://a/b", Image)],
)
def test_the_suffix_decides_for_what_the_server_fetches(url, kind):
    assert load_media(url) == kind(url=url)


def test_a_file_that_no_request_holds_is_not_read(tmp_path):
    with (tmp_path / "film.mp4").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(InvalidRequestError, match="2 GiB"):
        load_media(tmp_path / "film.mp4")
