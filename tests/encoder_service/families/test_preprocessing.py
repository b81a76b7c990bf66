"""What each adapter gives its tower, against what transformers' processors give theirs."""

import json
import shutil

import numpy as np
import PIL.Image
import pytest
import transformers

from shared.model.layout import MediaItem
from splitserve.protocol.errors import InvalidRequestError
from tests.support.adapters import items_of, load_encoder, pixel_values, seeded_encoder
from tests.support.clips import audio_file, clip, looped, melody, sound, video_file
from tests.support.families import seeded_checkpoint
from tests.support.media_cases import CASES, RECORDED, File, abridged, recorded, sample_of
from tests.support.pictures import drawing, picture

pytestmark = pytest.mark.ci

# Pillow and torchvision round differently when they scale, and SmolVLM2 scales twice.
LEVELS_APART = 2.2
SIZES = [(96, 64), (1, 1), (3, 22), (1300, 12), (70, 70), (256, 600), (900, 300), (301, 150)]
SIZES += map(tuple, np.random.default_rng(0).integers(20, 400, (12, 2)).tolist())
PIL_PROCESSORS = {
    "smolvlm": "SmolVLMImageProcessorPil",
    "qwen2_vl": "Qwen2VLImageProcessorPil",
    "qwen3_vl": "Qwen2VLImageProcessorPil",
    "gemma3": "Gemma3ImageProcessorPil",
    "llava": "CLIPImageProcessorPil",
    "internvl": "GotOcr2ImageProcessorPil",
}
CROPS = {"gemma3": {"do_pan_and_scan": True}, "internvl": {"crop_to_patches": True}}


@pytest.mark.parametrize("family", PIL_PROCESSORS)
def test_a_pictures_pixels_equal_those_of_transformers(family):
    adapter, folder = seeded_encoder(family).adapter, seeded_checkpoint(family)
    processor = getattr(transformers, PIL_PROCESSORS[family]).from_pretrained(folder)
    options = CROPS.get(family, {})
    defaults = transformers.Gemma3Processor.images_kwargs if family == "gemma3" else {}
    for size in SIZES:
        theirs = processor([drawing(1, size)], return_tensors="np", **defaults | options)
        item = MediaItem("image", picture(1, size, "BMP"), False, options)
        ours = pixel_values(adapter, [item])["pixel_values"].numpy()
        expected = theirs["pixel_values"][0] if family == "smolvlm" else theirs["pixel_values"]
        assert np.array_equal(ours, expected), size


@pytest.mark.parametrize("limits", [(1, 1), (1, 6), (3, 5), (4, 4), (1, 40)], ids=str)
def test_internvl_picks_the_grid_that_transformers_picks(limits):
    from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

    options = dict(zip(("min_patches", "max_patches"), limits, strict=True))
    describe = seeded_encoder("internvl").adapter.describe
    for size in [*SIZES, (118, 119), (119, 119), (168, 168), (300, 400), (600, 600)]:
        columns, rows = get_optimal_tiled_canvas(size[::-1], (84, 84), *limits)
        data = picture(1, size, "BMP")
        pieces = describe(MediaItem("image", data, False, options)).pieces
        assert len(pieces) == columns * rows + (columns * rows > 1), size
    assert describe(MediaItem("image", data, True, options)).pieces == (9,)
    assert describe(MediaItem("image", data, False, {"crop_to_patches": False})).pieces == (9,)


@pytest.mark.parametrize("budget", [70, 140])
def test_gemma_4s_patches_equal_those_of_transformers(budget):
    adapter, options = seeded_encoder("gemma4-small").adapter, {"max_soft_tokens": budget}
    processor = transformers.Gemma4ImageProcessorPil.from_pretrained(seeded_checkpoint("gemma4"))
    for size in [*SIZES, (2, 900), (120, 84)]:  # the last fills 70 cells exactly
        theirs = processor([drawing(1, size)], return_tensors="np", **options)
        item = MediaItem("image", picture(1, size, "BMP"), False, options)
        ours, rows = pixel_values(adapter, [item])["pixel_values"], adapter.describe(item).rows
        assert rows == theirs["num_soft_tokens_per_image"][0], size
        assert np.array_equal(ours, theirs["pixel_values"][0, : 9 * rows]), size
    assert adapter.describe(MediaItem("image", picture(1, (120, 84)), True, options)).rows == 70


def adapter_for(family, case, folder):
    if not case.saved:
        return seeded_encoder(family).adapter
    shutil.copytree(seeded_checkpoint(family), folder)
    settings = json.loads(max(folder.glob("*preprocessor_config.json")).read_text())
    (folder / "video_preprocessor_config.json").write_text(json.dumps(settings | case.saved))
    return load_encoder(folder).adapter


@pytest.mark.parametrize(
    ("family", "name"),
    [
        (f, name)
        for f in RECORDED
        for name, case in CASES[f].items()
        if case.files[0].kind == "video"
    ],
)
def test_a_videos_frames_and_timestamps_are_those_of_transformers(family, name, tmp_path):
    case, expected = CASES[family][name], recorded(family, name)
    adapter, [video, *_] = adapter_for(family, case, tmp_path / "model"), items_of(case)
    layout = adapter.describe(video)
    assert abridged(layout.text) in expected["text"]
    [(key, ours)] = pixel_values(adapter, [video]).items()
    assert list(ours.shape) == expected[key]["shape"][-ours.ndim :]
    level = 1 / 255 / (0.26 if family.startswith(("qwen2", "internvl")) else 0.5)
    apart = np.abs(sample_of(ours) - expected[key]["sample"]) / level
    assert apart.max() < LEVELS_APART
    assert np.mean(apart > 0.5) < 0.1  # going down before across would move a third of them

    other = File("video", 9, case.files[0].shape).data()
    control = pixel_values(adapter, [MediaItem("video", other, False, case.options)])[key]
    assert np.abs(sample_of(control) - expected[key]["sample"]).max() > 50 * level


@pytest.mark.parametrize("samples", [321, 640, 961, 16_001, 480_000])
def test_audio_features_and_their_count_equal_those_of_transformers(samples):
    processor = transformers.AutoProcessor.from_pretrained(seeded_checkpoint("qwen2_audio"))
    wave = melody(1, samples / 16000)
    expected = processor(text="<|AUDIO|>", audio=[wave], sampling_rate=16000, return_tensors="np")
    adapter = seeded_encoder("qwen2_audio").adapter
    item = MediaItem("audio", audio_file(wave), False, {})
    [window] = adapter.prepare(item)
    # Its float32 form follows the CPU, and is about 1e-4 from its float64 one.
    padded = np.pad(wave, (0, 480_000 - samples))[None]
    precise = processor.feature_extractor._np_extract_fbank_features(padded, "cpu")
    np.testing.assert_allclose(window.spectrogram, precise, rtol=0, atol=5e-7)
    np.testing.assert_allclose(window.spectrogram, expected["input_features"], rtol=0, atol=5e-4)
    assert adapter.describe(item).pieces == (expected["input_ids"].size,)


@pytest.mark.parametrize(
    ("samples", "pieces"), [(1, (1,)), (480_001, (750, 1)), (1_040_000, (750, 750, 125))]
)
def test_audio_of_any_length_has_rows_for_all_of_it(samples, pieces):
    adapter = seeded_encoder("qwen2_audio").adapter
    item = MediaItem("audio", sound(1, samples / 16000), False, {})
    assert adapter.describe(item).pieces == pieces
    assert tuple(len(adapter.compute(window)) for window in adapter.prepare(item)) == pieces


@pytest.mark.parametrize("options", [{}, {"num_frames": 1}, {"num_frames": 3}], ids=str)
@pytest.mark.parametrize("family", RECORDED)
def test_a_clip_of_one_frame_is_served(family, options):
    adapter, item = seeded_encoder(family).adapter, MediaItem("video", clip(1, 1), False, options)
    pieces = tuple(len(adapter.compute(piece)) for piece in adapter.prepare(item))
    assert pieces == adapter.describe(item).pieces != ()


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl"])
@pytest.mark.parametrize("kind", ["image", "video"])
def test_low_detail_is_at_most_64_rows_a_piece(family, kind):
    data = picture(1, (400, 400)) if kind == "image" else clip(1, 4, size=(400, 400))
    describe, roomy = seeded_encoder(family).adapter.describe, {"max_pixels": 10**6}
    assert set(describe(MediaItem(kind, data, True, roomy)).pieces) == {64}
    assert min(describe(MediaItem(kind, data, False, roomy)).pieces) > 64


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl"])
def test_the_options_of_qwens_model_cards_mean_what_their_twins_do(family):
    def pieces(kind, **options):
        data = picture(1, (400, 400)) if kind == "image" else clip(1, 20, 5, (150, 90))
        return seeded_encoder(family).adapter.describe(MediaItem(kind, data, False, options)).pieces

    for kind in ("image", "video"):
        sized = pieces(kind, size={"shortest_edge": 1000, "longest_edge": 9000})
        assert sized == pieces(kind, min_pixels=1000, max_pixels=9000) != pieces(kind)
    assert pieces("video", fps=1, do_sample_frames=True) == pieces("video", fps=1)
    every_frame = pieces("video", fps=1, do_sample_frames=False)
    assert every_frame == pieces("video", num_frames=20) != pieces("video", fps=1)


def test_a_picture_is_scaled_down_to_the_checkpoints_limit_whatever_max_pixels_allows():
    item = MediaItem("image", picture(1, (900, 900)), False, {"max_pixels": 469_762_048})
    assert seeded_encoder("qwen2_vl").adapter.describe(item).pieces == (14 * 14,)  # of 200


def test_frames_are_scaled_down_to_fit_the_context_under_the_published_limits(tmp_path):
    folder = shutil.copytree(seeded_checkpoint("qwen2_vl"), tmp_path / "model")
    for file, change in {
        "config.json": {"max_position_embeddings": 32768},
        "preprocessor_config.json": {"min_pixels": 3136, "max_pixels": 12_845_056},
    }.items():
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | change))
    adapter = load_encoder(folder).adapter
    data = looped(video_file([PIL.Image.new("RGB", (1920, 1080))] * 2, fps=2), 13)
    assert adapter.describe(MediaItem("video", data, False, {"fps": 1})).pieces == (69 * 39,) * 6
    item = MediaItem("video", data, False, {})
    assert adapter.describe(item).pieces == (63 * 35,) * 13  # 87% of the context
    assert next(adapter.prepare(item)).frames.shape == (2, 35 * 28, 63 * 28, 3)


@pytest.mark.parametrize(
    ("family", "good", "bad", "message"),
    [
        ("qwen2_vl", {"fps": 2, "do_sample_frames": True}, {"fps": "2"}, "fps"),
        ("qwen2_5_vl", {"size": {"longest_edge": 9000}}, {"size": {"width": 9}}, "width"),
        ("qwen3_vl", {"min_pixels": 9000}, {"min_pixels": 10**9}, "lower min_pixels"),
        ("smolvlm", {"num_frames": 9}, {"size": {"longest_edge": 9000}}, "at most 384"),
        ("gemma3", {"do_pan_and_scan": True}, {"fps": 2}, "it takes do_pan_and_scan"),
        ("internvl", {"max_patches": 40}, {"min_patches": 13}, "max_patches only 12"),
        ("gemma4", {"max_soft_tokens": 70}, {"max_soft_tokens": 100}, "100.*max_soft_tokens"),
        ("gemma4", {}, {"max_soft_tokens": 140}, "at most 70"),
        ("llava", {}, {"fps": 2}, "it takes none"),
        ("qwen2_audio", {}, {"fps": 2}, "it takes none"),
    ],
)
def test_options_are_checked_without_a_file(family, good, bad, message):
    check = seeded_encoder(family).adapter.check_options
    check(good)
    with pytest.raises(InvalidRequestError, match=message):
        check(bad)


@pytest.mark.parametrize(
    ("family", "file", "options", "message"),
    [
        ("qwen2_vl", File("image", 1, ((603, 3),)), {}, "over 200 times"),
        ("llava", File("image", 1, ((3, 603),)), {}, "over 200 times"),
        ("qwen2_vl", File("image", 1), {"min_pixels": 10**9}, "limit is 200; lower min_pixels"),
        (
            "qwen2_vl",
            File("video", 1, (90,)),
            {"min_pixels": 10**5, "max_pixels": 10**5, "fps": 5},
            "context is 4,096",
        ),
        ("qwen3_vl", File("video", 1), {"fps": 0}, "fps"),
        (
            "qwen3_vl",
            File("video", 1, (769, 30, (32, 32))),
            {"do_sample_frames": False},
            "takes 768",
        ),
        ("smolvlm", File("video", 1), {"num_frames": 1000}, "num_frames"),
        ("internvl", File("video", 1, (456, 30, (32, 32))), {"fps": 30}, "context holds 455"),
        ("llava", File("image", 1), {"fps": 1}, "it takes none"),
        ("gemma3", File("video", 1), {}, "takes no 'video', only image"),
        ("gemma4-small", File("audio", 1, (1,)), {}, "takes no 'audio', only image"),
        ("qwen2_audio", File("audio", 1, (165,)), {}, "over 164 seconds"),
    ],
)
def test_what_a_family_cannot_take_is_refused_with_the_cause(family, file, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        seeded_encoder(family).adapter.describe(MediaItem(file.kind, file.data(), False, options))
