import io

import av
import numpy as np
import pytest

from encoder_service.media import audio
from encoder_service.media.audio import decode_audio
from splitserve.protocol.errors import InvalidRequestError
from tests.support.clips import audio_file, clip, melody, sound
from tests.support.pictures import picture

RATE = 16000


def decoded(data):
    return decode_audio(data, RATE, 60)


def error(samples, expected):
    """Relative, away from the ends, where filters and codecs ring."""
    inner = slice(800, len(expected) - 800)
    return np.linalg.norm(samples[inner] - expected[inner]) / np.linalg.norm(expected[inner])


@pytest.mark.parametrize(
    ("format", "codec", "rate", "channels", "most_error"),
    [
        ("wav", "pcm_f32le", 16000, 1, 1e-9),
        ("wav", "pcm_s16le", 44100, 2, 1e-3),
        ("wav", "pcm_s24le", 192000, 6, 1e-3),
        ("wav", "pcm_s32le", 11025, 11, 1e-3),
        ("wav", "pcm_u8", 8000, 1, 0.03),
        ("wav", "pcm_mulaw", 8000, 1, 0.03),
        ("flac", "flac", 96000, 2, 1e-3),
        ("mp3", "libmp3lame", 44100, 2, 0.1),
        ("ogg", "libopus", 48000, 1, 0.15),
        ("ogg", "vorbis", 44100, 2, 0.1),
        ("ipod", "aac", 22050, 2, 0.1),
        ("ipod", "alac", 48000, 6, 1e-3),
        ("webm", "libopus", 48000, 2, 0.15),
        ("avi", "pcm_s16le", 44100, 2, 1e-3),
    ],
)
def test_any_format_rate_and_channel_count_gives_the_mean_at_our_rate(
    format, codec, rate, channels, most_error
):
    seeds = [0, 0] if codec == "vorbis" else range(channels)  # FFmpeg's encoder mangles a second
    data = audio_file([melody(seed, 0.5, rate) for seed in seeds], rate, format, codec)
    samples = decoded(data)
    expected = np.mean([melody(seed, 0.5) for seed in seeds], axis=0)
    assert samples.dtype == np.float32
    assert -2 <= len(samples) - len(expected) < 0.05 * RATE
    assert error(samples, expected) < most_error < 1 < error(samples, melody(99, 0.5))


@pytest.mark.parametrize(
    ("count", "rate", "expected"), [(1, 48000, 1), (5, 8000, 10), (3, 7, 6858)]
)
def test_the_shortest_clips_keep_their_length(count, rate, expected):
    samples = decoded(audio_file(np.full(count, 0.5, np.float32), rate))
    assert len(samples) == expected
    assert samples[0] > 0.1


def test_files_joined_end_to_end_are_heard_whole_at_each_ones_rate():
    parts = [audio_file(melody(1, 1, rate), rate, "mp3", "libmp3lame") for rate in (44100, 32000)]
    assert len(decoded(b"".join(parts))) / RATE == pytest.approx(2, abs=0.15)


@pytest.mark.parametrize(
    ("format", "codec"),
    [
        ("asf", "wmav2"),
        ("avi", "libmp3lame"),
        *(("mpegts", each) for each in ("aac", "mp2", "ac3")),
    ],
)
def test_the_sound_of_other_containers_is_heard_after_its_codecs_delay(format, codec):
    samples = decoded(audio_file(melody(1, 1, 48000), 48000, format, codec))
    middle = melody(1, 1)[4000:8000]
    start = np.correlate(samples[3000:9000], middle).argmax() + 3000
    assert error(samples[start : start + 4000], middle) < 0.25


def with_a_broken_frame(data, index, format="mp4"):
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format) as target:
        copy = target.add_stream_from_template(source.streams.audio[0])
        packets = [packet for packet in source.demux() if packet.size]
        packets[index].update(
            b"\x21\xff" * (packets[index].size // 2) + bytes(packets[index].size % 2)
        )
        for packet in packets:
            packet.stream = copy
            target.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_a_broken_frame_is_dropped_at_the_end_and_refused_in_the_middle(format):
    data = audio_file(melody(1, 1), RATE, format, "aac")
    whole, samples = decoded(data), decoded(with_a_broken_frame(data, -1, format))
    assert 0 < len(whole) - len(samples) <= 1024
    assert np.array_equal(samples, whole[: len(samples)])
    with pytest.raises(InvalidRequestError, match="corrupt"):
        decoded(with_a_broken_frame(data, 5, format))


STREAMS = [("adts", "aac"), ("flac", "flac"), ("mp3", "libmp3lame"), ("mpegts", "aac")]


@pytest.mark.parametrize(("format", "codec"), [*STREAMS, ("wav", "pcm_s16le")])
def test_stray_bytes_at_the_end_change_nothing_and_missing_ones_cost_a_frame(format, codec):
    data = audio_file(melody(1, 1), RATE, format, codec)
    whole = decoded(data)
    for count in (1, 2, 7, 9, 128):
        assert np.array_equal(decoded(data + bytes(count)), whole)
    assert len(whole) - 0.3 * RATE < len(decoded(data[:-5])) <= len(whole)


@pytest.mark.parametrize("count", [2**10, 2**14, 2**14 + 1])
def test_a_part_of_a_sample_is_dropped_at_any_length(count):
    data = audio_file(melody(1, 2)[:count], RATE, "wav", "pcm_s16le")
    header, _, rest = data.partition(b"data")
    odd = header + b"data" + (2 * count + 1).to_bytes(4, "little") + rest[4:] + b"\1"
    assert np.array_equal(decoded(odd), decoded(data))


def test_a_file_cut_well_before_the_end_that_it_states_is_refused():
    data = audio_file(melody(1, 3), RATE, "flac", "flac")
    with pytest.raises(InvalidRequestError, match="truncated"):
        decoded(data[: len(data) // 2])


def test_samples_that_are_no_numbers_are_made_finite():
    samples = decoded(audio_file(np.array([np.nan, np.inf, -1e38, 0.5], np.float32)))
    assert samples.tolist() == [0, 2**15, -(2**15), 0.5]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"", "not audio"),
        (lambda: picture(1), "send WAV, FLAC, MP3, Ogg or M4A"),
        (lambda: b"ffconcat version 1.0\nfile other.wav\n", "not audio"),
        (lambda: audio_file(melody(1, 0.1), RATE, "aiff", "pcm_s16be"), "format is AIFF"),
        (lambda: clip(1), "no audio in it"),
        (lambda: sound(1).partition(b"data")[0] + b"data\0\0\0\0", "no samples"),
        (lambda: audio_file(np.zeros(100, np.float32), rate=1), "over 60 seconds"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(make, message):
    with pytest.raises(InvalidRequestError, match=message) as raised:
        decoded(make())
    assert "\n" not in str(raised.value)


def test_the_samples_decoded_are_bounded_over_all_channels(monkeypatch):
    monkeypatch.setattr(audio, "_MOST_SAMPLES_DECODED", RATE)
    assert len(decoded(sound(1))) == RATE
    with pytest.raises(InvalidRequestError, match="over 16,000 samples"):
        decoded(audio_file([melody(1, 1)] * 2))
