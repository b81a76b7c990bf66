import gc
import io
import socket
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from encoder_service.media import frame_index, video
from encoder_service.media.video import VideoReader
from splitserve.protocol.errors import InvalidRequestError
from tests.support.clips import looped, sound, video_file
from tests.support.pictures import drawing, picture, saved

FRAMES = 40


def numbered(index, size=(64, 48)):
    """A frame whose grey tells its index, with a moving mark so that frames build on each other."""
    image = Image.new("RGB", size, (20 + 5 * index,) * 3)
    image.paste("white", (index, 0, index + 4, 4))
    return image


def numbers(frames):
    return [round((np.median(frame) - 20) / 5) for frame in frames]


def counting(frames=FRAMES, fps=10, **options):
    return video_file([numbered(index) for index in range(frames)], fps, **options)


def opened(data):
    return VideoReader(data, 10**8)


KINDS = {
    "mp4": {},
    "mp4 with open groups": {"x264-params": "open-gop=1:bframes=3:b-adapt=0"},
    "mp4 in fragments": {"muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "mov in 10-bit hevc": {"format": "mov", "codec": "libx265", "pixels": "yuv420p10le"},
    "mov in prores": {"format": "mov", "codec": "prores", "pixels": "yuv422p10le"},
    "mkv": {"format": "matroska"},
    "mkv at 29.97": {"format": "matroska", "fps": Fraction(30000, 1001)},
    "webm": {"format": "webm", "codec": "libvpx-vp9"},
    "webm in av1": {"format": "webm", "codec": "libsvtav1", "crf": "4", "svtav1-params": "lp=1"},
    "webm from a recorder": {"format": "webm", "codec": "libvpx", "muxing": {"live": "1"}},
    "avi": {"format": "avi", "codec": "mpeg4", "bf": "2", "qmax": "1", "qmin": "1"},
    "avi in h.264": {"format": "avi"},
    "avi in motion jpeg": {"format": "avi", "codec": "mjpeg", "pixels": "yuvj420p", "qmax": "2"},
    "avi uncompressed": {"format": "avi", "codec": "rawvideo", "pixels": "bgr24"},
    "asf": {"format": "asf", "codec": "wmv2", "g": "1", "qmax": "2"},
    "asf in h.264": {"format": "asf"},
    "ts": {"format": "mpegts"},
    "ts with open groups": {"format": "mpegts", "x264-params": "open-gop=1:bframes=3:b-adapt=0"},
    "ts in hevc": {"format": "mpegts", "codec": "libx265"},
    "ts of a camcorder": {"format": "mpegts", "muxing": {"mpegts_m2ts_mode": "1"}},
}


@pytest.mark.parametrize("kind", KINDS)
def test_seeking_gives_the_very_frames_that_playing_gives(kind):
    data = counting(**KINDS[kind])
    with av.open(io.BytesIO(data)) as container:
        played = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert numbers(played) == list(range(FRAMES))

    clip = opened(data)
    assert (clip.frame_count, clip.size) == (FRAMES, (64, 48))
    assert clip.fps == pytest.approx(float(KINDS[kind].get("fps", 10)))
    for indices in (range(FRAMES), [0, 0, 11, 12, 13, 35, 39, 39], [23], [10, 38]):
        assert np.array_equal(list(clip.frames(indices)), [played[index] for index in indices])


def test_frames_far_apart_are_reached_without_decoding_those_between(monkeypatch):
    clip = opened(looped(counting(12), 500))
    monkeypatch.setattr(video, "_MOST_PIXELS_DECODED", 20 * 64 * 48)
    assert numbers(clip.frames([3, 3000 + 7, 5999 - 6])) == [3, 7, 5]
    with pytest.raises(InvalidRequestError, match="too much decoding"):
        list(clip.frames([11, 3000 + 11]))


@pytest.mark.parametrize("restart_ms", [0, 2000, 3_600_000])
def test_transport_streams_joined_end_to_end_play_on(restart_ms):
    def part(first, start_ms):
        frames = [numbered(first + index) for index in range(20)]
        times_ms = range(start_ms, start_ms + 2000, 100)
        return video_file(frames, 10, "mpegts", times_ms=times_ms, bf="0")

    clip = opened(part(0, 0) + part(20, restart_ms))
    assert (clip.frame_count, clip.fps) == (FRAMES, 10)
    assert numbers(clip.frames(range(FRAMES))) == list(range(FRAMES))


def test_a_transport_stream_that_begins_midway_starts_at_its_next_key_frame():
    data = counting(format="mpegts")
    clip = opened(data[len(data) // 6 :])
    assert (clip.frame_count, numbers(clip.frames([0, 27]))) == (28, [12, 39])


def gif(images, **options):
    return saved(images[0], "GIF", save_all=True, append_images=images[1:], **options)


def test_a_gif_plays_at_its_own_delays_with_or_without_its_end_marker():
    data = gif([numbered(index) for index in range(4)], duration=[100, 100, 100, 500], loop=0)
    for clip in map(opened, (data, data[:-1], data + b"\r\n")):
        assert (clip.duration_s, numbers(clip.frames(range(4)))) == (0.8, [0, 2, 3, 3])


@pytest.mark.parametrize(("ink", "background"), [(255, 0), (0, 255)])
def test_transparent_frames_get_a_background_that_shows_them(ink, background):
    images = [Image.new("RGBA", (16, 16)) for _ in range(2)]
    for index, image in enumerate(images):
        image.paste((ink, ink, ink, 255), (4, 4, 8 + index, 8))
    [frame] = opened(gif(images, duration=100, disposal=2)).frames([1])
    assert [frame.getpixel(at) for at in ((0, 0), (5, 5))] == [(background,) * 3, (ink,) * 3]


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_at_a_varying_rate_a_frame_is_the_one_on_show_at_its_time(format):
    times_ms = [*range(0, 1000, 50), *range(1000, 9000, 400)]
    clip = opened(counting(times_ms=times_ms, format=format, bf="0"))
    assert 8.6 <= clip.duration_s <= 9.1
    on_show = [np.searchsorted(times_ms, 1000 * i / clip.fps + 20, "right") - 1 for i in range(40)]
    assert numbers(clip.frames(range(FRAMES))) == on_show != list(range(FRAMES))


def test_frames_that_an_edit_hides_are_left_out():
    clip = opened(counting(times_ms=range(-500, 3500, 100), bf="0"))
    assert clip.frame_count == 35
    assert numbers(clip.frames([0, 34])) == [5, 39]


@pytest.mark.parametrize("kind", ["mp4", "mkv", "webm"])
def test_a_clip_may_be_one_frame(kind):
    clip = opened(counting(1, **KINDS[kind]))
    assert (clip.frame_count, numbers(clip.frames([0]))) == (1, [0])


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_frames_are_turned_as_the_file_says(degrees, mirrored):
    stored = drawing(1)
    data = video_file([stored], adjust=lambda s: s.set_display_rotation(degrees, hflip=mirrored))
    expected = np.rot90(np.asarray(stored, int), degrees // 90)[:, :: -1 if mirrored else 1]
    clip = opened(data)
    [frame] = clip.frames([0])
    assert clip.size == frame.size == expected.shape[1::-1]
    assert np.abs(frame - expected).mean() < 12 < np.abs(frame - expected[::-1]).mean()


def test_pixels_that_are_not_square_widen_the_size():
    def anamorphic(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    assert opened(counting(2, adjust=anamorphic)).size == (96, 48)


def cut_short():
    data = counting(muxing={"movflags": "frag_keyframe+empty_moov"})
    return data[: data.rindex(b"mdat") + 40]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"", "not video"),
        (lambda: picture(1), "format is PNG, which is not read as video"),
        (lambda: sound(1), "format is WAV"),
        (lambda: counting(format="flv"), "format is FLV, .*; send MP4, MOV, WebM"),
        (lambda: gif([drawing(1), drawing(2)])[:-20], "a frame is cut short"),
        (lambda: counting(format="mov", codec="qtrle", pixels="rgb24"), "is in qtrle; convert"),
        (lambda: counting()[:900], "truncated or corrupt"),
        (cut_short, "truncated or corrupt"),
        (lambda: counting(3, format="matroska", times_ms=[0, 1, 10**8], bf="0"), "over 24 hours"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(make, message):
    with pytest.raises(InvalidRequestError, match=message) as raised:
        opened(make())
    assert "\n" not in str(raised.value)


def test_what_a_small_file_can_cost_is_bounded(monkeypatch):
    with pytest.raises(InvalidRequestError, match="64 x 48, and the limit is 3,000"):
        VideoReader(counting(1), 3000)
    monkeypatch.setattr(video, "_MOST_PIXELS_FOR_A_FRAME", 20 * 64 * 48)
    opened(counting()).check_cost([39])
    with pytest.raises(InvalidRequestError, match="too much decoding"):
        opened(counting(g="100")).check_cost([39])
    monkeypatch.setattr(frame_index, "_MOST_FRAMES", FRAMES - 1)
    with pytest.raises(InvalidRequestError, match="over 39 frames"):
        opened(counting())


def test_damage_anywhere_gives_frames_or_a_refusal():
    random, outcomes = np.random.default_rng(0), set()
    clips = [counting(**KINDS[kind]) for kind in ("mp4", "webm", "avi in h.264", "asf", "ts")]
    for data in (*clips, gif([numbered(index) for index in range(9)])):
        for _ in range(60):
            damaged = np.frombuffer(data, np.uint8).copy()
            damaged[random.integers(len(data), size=4)] = random.integers(256, size=4)
            try:
                clip = opened(damaged.tobytes())
                outcomes.add(len(list(clip.frames([0, clip.frame_count - 1]))))
            except InvalidRequestError:
                outcomes.add("refused")
    assert outcomes == {2, "refused"}


def test_a_file_that_names_another_file_or_a_url_opens_neither(tmp_path, monkeypatch):
    (tmp_path / "other.mp4").write_bytes(counting())
    monkeypatch.chdir(tmp_path)
    concat = b"ffconcat version 1.0\nfile other.mp4\n"
    with av.open(io.BytesIO(concat), options={"protocol_whitelist": "file"}) as unguarded:
        assert unguarded.streams.video
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/other.ts"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{url}\n#EXT-X-ENDLIST\n"
        for data in (concat, playlist.encode()):
            with pytest.raises(InvalidRequestError, match="not video"):
                opened(data)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_file_is_let_go_without_waiting_for_the_collector():
    data = counting()
    gc.disable()
    try:
        holders = sys.getrefcount(data)
        frames = opened(data).frames([0, 20, 39])
        next(frames)
        assert sys.getrefcount(data) > holders
        frames.close()
        assert sys.getrefcount(data) == holders
    finally:
        gc.enable()
