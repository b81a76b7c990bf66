import io
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor, Idefics3ForConditionalGeneration

from encoder_service.families import Setup, load_adapter
from encoder_service.model import EncoderModel
from shared.model.checkpoint import Checkpoint
from shared.model.layout import MediaItem
from shared.ops import backends, load_ops
from splitserve.protocol.errors import InvalidRequestError, StartupError
from splitserve.settings import EncoderSettings
from tests.support.encoders import item, tiny_encoder
from tests.support.pictures import drawing, picture

SIZES = [
    (96, 64),
    (64, 96),
    (1, 1),
    (22, 3),
    (3, 22),
    (3000, 12),
    (5, 2000),
    (128, 128),
    (301, 150),
]
OPTIONS = [{}, {"do_image_splitting": False}, *({"size": {"longest_edge": n}} for n in (40, 201))]


@pytest.fixture(scope="module")
def processor(tiny):
    return AutoProcessor.from_pretrained(tiny)


def adapter_of(folder, dtype=torch.float32, ops=None):
    return load_adapter(
        Setup(Checkpoint(folder), dtype, ops or load_ops(torch.device("cpu")), 10**8)
    )


def rows(adapter, item):
    return torch.cat([adapter.compute(piece).clone() for piece in adapter.prepare(item)])


def transformers_rows(folder, image, dtype=torch.float32, **options):
    model = Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=dtype)
    images = AutoProcessor.from_pretrained(folder).image_processor
    with torch.no_grad():
        features = model.get_image_features(**images([image], return_tensors="pt", **options))
    return torch.cat(list(features.pooler_output)).flatten(0, -2).float()


def assert_same_inputs(adapter, processor, size, options):
    expected = processor(text="<image>", images=[drawing(1, size)], return_tensors="np", **options)
    one = item(picture(1, size, "BMP"), **options)
    layout, tiles = adapter.describe(one), np.stack(list(adapter.prepare(one)))
    pixels = adapter.settings.normalised(tiles).numpy()

    ids = processor.tokenizer(layout.text).input_ids
    assert ids == expected["input_ids"][0].tolist(), (size, options)
    assert ids.count(processor.image_token_id) == layout.rows
    assert len(tiles) == len(layout.pieces)
    assert np.array_equal(pixels, expected["pixel_values"][0]), (size, options)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_token_ids_and_pixels_equal_those_of_transformers(processor, options):
    random_sizes = np.random.default_rng(0).integers(1, 400, (25, 2)).tolist()
    for size in [*SIZES, *map(tuple, random_sizes)]:
        assert_same_inputs(tiny_encoder().adapter, processor, size, options)


def test_a_picture_large_enough_to_be_read_in_bands_has_the_same_pixels(processor):
    assert_same_inputs(tiny_encoder().adapter, processor, (2500, 1900), {})


def test_low_detail_is_one_tile_whatever_the_options_say():
    adapter = tiny_encoder().adapter
    low = item(1, low_detail=True, do_image_splitting=True)
    assert adapter.describe(low).pieces == (16,)
    assert torch.equal(rows(adapter, low), rows(adapter, item(1, do_image_splitting=False)))


def test_the_swapped_tower_matches_that_of_transformers(tiny):
    expected = transformers_rows(tiny, drawing(1))
    adapter = tiny_encoder().adapter
    assert (rows(adapter, item(1)) - expected).abs().max() < 5e-5
    assert (rows(adapter, item(2)) - expected).abs().max() > 0.5


def test_in_bfloat16_it_errs_no_more_than_transformers_does(tiny):
    exact = transformers_rows(tiny, drawing(1))
    theirs = (transformers_rows(tiny, drawing(1), torch.bfloat16) - exact).abs().mean()
    assert 0 < (rows(tiny_encoder("bfloat16").adapter, item(1)) - exact).abs().mean() <= theirs


def assert_same_bits_at_any_thread_count(folder, dtype, one, other):
    ops = load_ops(torch.device("cpu"))
    adapter, results = adapter_of(folder, dtype, ops), []
    try:
        for threads in (1, 2, 3, 5, 7):
            ops.set_threads(threads)
            results.append(rows(adapter, one))
    finally:
        ops.set_threads(None)
    assert all(torch.equal(result, results[0]) for result in results)
    assert not torch.equal(rows(adapter, other), results[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_tower_gives_the_same_bits_at_any_thread_count(tiny, dtype):
    tiny_encoder()  # puts torch on one thread, as in the service
    assert_same_bits_at_any_thread_count(tiny, dtype, item(1), item(2))


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_so_does_the_real_tower(dtype):
    tiny_encoder()
    folder = Checkpoint.resolve(EncoderSettings().model).folder
    assert_same_bits_at_any_thread_count(folder, dtype, item(1, True), item(2, True))


@pytest.mark.long
def test_the_real_tower_and_its_inputs_match_transformers():
    folder = Checkpoint.resolve(EncoderSettings().model).folder
    adapter, processor = adapter_of(folder), AutoProcessor.from_pretrained(folder)
    for size in [(512, 512), (451, 300), (7, 2500), (2600, 1733)]:
        assert_same_inputs(adapter, processor, size, {})
    expected = transformers_rows(folder, drawing(1), do_image_splitting=False)
    assert (rows(adapter, item(1, True)) - expected).abs().max() < 1e-4 * expected.abs().max()


def test_pictures_of_the_same_bytes_and_different_shapes_differ():
    def shaped(size):
        file = io.BytesIO()
        Image.frombytes("RGB", size, drawing(1).tobytes()).save(file, "PNG")
        return rows(tiny_encoder().adapter, item(file.getvalue()))

    assert not torch.equal(shaped((96, 64)), shaped((64, 96)))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"max_pixels": 5}, "'max_pixels'.*takes do_image_splitting and size"),
        ({"do_image_splitting": "no"}, "do_image_splitting"),
        ({"size": {"longest_edge": 0}}, "longest_edge"),
        ({"size": {"longest_edge": 10**9}}, "at most 384"),
        ({"size": {"longest_edge": 64, "height": 3}}, "height"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, named):
    with pytest.raises(InvalidRequestError, match=named):
        tiny_encoder().adapter.describe(item(1, **options))


def test_another_kind_of_media_is_refused():
    with pytest.raises(InvalidRequestError, match="no 'audio'"):
        tiny_encoder().adapter.describe(MediaItem("audio", picture(1), False, {}))


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_the_family_is_chosen_from_the_config(copy):
    def rename(config):
        config["model_type"], config["vision_config"]["model_type"] = "smolvlm", "smolvlm_vision"

    edit(copy / "config.json", rename)
    assert torch.equal(rows(adapter_of(copy), item(1)), rows(tiny_encoder().adapter, item(1)))
    edit(copy / "config.json", lambda config: config.update(model_type="blip"))
    with pytest.raises(StartupError, match="no encoder for models of type 'blip'"):
        adapter_of(copy)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("model.vision_model.post_layernorm.bias", None, "lacks the weight"),
        ("model.vision_model.post_layernorm.bias", torch.zeros(5), r"has shape \[5\]"),
        ("model.connector.extra", torch.zeros(1), "does not call for"),
    ],
)
def test_a_weight_that_is_missing_misshapen_or_left_over_stops_the_start(
    copy, name, value, message
):
    weights = {**load_file(copy / "model.safetensors"), name: value}
    save_file({k: v for k, v in weights.items() if v is not None}, copy / "edited")
    (copy / "edited").replace(copy / "model.safetensors")
    with pytest.raises(StartupError, match=message):
        adapter_of(copy)


def test_the_fingerprint_covers_dtype_and_preprocessing_but_not_the_folder(copy):
    def load():
        return EncoderModel.load(Checkpoint(copy), EncoderSettings()).fingerprint

    assert load() == tiny_encoder().fingerprint != tiny_encoder("bfloat16").fingerprint
    edit(copy / "processor_config.json", lambda saved: saved["image_processor"].update(resample=2))
    assert load() != tiny_encoder().fingerprint


def test_only_avx2_and_avx512_share_a_fingerprint(copy, monkeypatch):
    def fingerprint_on(backend):
        monkeypatch.setenv("SPLITSERVE_KERNELS", backend)
        return EncoderModel.load(Checkpoint(copy), EncoderSettings(device="cpu")).fingerprint

    found = {backend: fingerprint_on(backend) for backend in backends()}
    if "avx512" in found:
        assert found.pop("avx512") == found["avx2"]
    assert len(set(found.values())) == len(found)
