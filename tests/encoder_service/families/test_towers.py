"""What every adapter owes the service, whatever its family."""

import gc
import json
import shutil
from types import FunctionType, ModuleType

import pytest
import torch
from safetensors.torch import load_file, save_file

from splitserve.protocol.errors import StartupError
from tests.support.adapters import items_of, load_encoder, rows, seeded_encoder
from tests.support.families import FAMILIES, seeded_checkpoint
from tests.support.media_cases import CASES, Case, File

pytestmark = pytest.mark.ci

every_family = pytest.mark.parametrize("family", [name for name in FAMILIES if FAMILIES[name]])


def last_item(family):
    """Of several pieces, where the family has such."""
    if family == "qwen2_audio":
        return items_of(Case((File("audio", 1, (31,)),)))[0]
    name = next(name for name in ("video", "pan and scan", "image") if name in CASES[family])
    return items_of(CASES[family][name])[0]


@every_family
def test_rows_are_the_same_at_any_thread_count_and_from_any_piece_on(family):
    model, item = seeded_encoder(family), last_item(family)
    layout, expected = model.adapter.describe(item), rows(model.adapter, item)
    assert expected.shape == (layout.rows, layout.row_width)
    try:
        for threads in (1, 3):
            model.ops.set_threads(threads)
            assert torch.equal(rows(model.adapter, item), expected)
    finally:
        model.ops.set_threads(None)
    for first in range(1, len(layout.pieces)):
        assert torch.equal(rows(model.adapter, item, first), expected[sum(layout.pieces[:first]) :])
    assert not torch.equal(expected[0], expected[-1])


@every_family
def test_the_largest_piece_and_freed_buffers_leave_no_trace(family):
    adapter, item = seeded_encoder(family).adapter, last_item(family)
    expected = rows(adapter, item)
    assert len(adapter.compute(adapter.largest_piece())) >= max(adapter.describe(item).pieces)
    assert torch.equal(rows(adapter, item), expected)
    adapter.release_buffers()
    assert torch.equal(rows(adapter, item), expected)


def tensors_held_by(root):
    seen, queue, found = set(), [root], set()
    while queue:
        held = queue.pop()
        if isinstance(held, torch.Tensor):
            found |= {id(held)} if held.numel() else set()
        elif id(held) not in seen and not isinstance(held, type | FunctionType | ModuleType):
            seen.add(id(held))
            queue += gc.get_referents(held)
    return found


@every_family
def test_once_its_buffers_are_freed_it_holds_only_the_weights_that_it_lists(family):
    model = seeded_encoder(family)
    rows(model.adapter, last_item(family))
    listed = {id(weight) for weight in model.adapter.weights()}
    assert tensors_held_by(model.adapter) > listed
    model.adapter.release_buffers()
    assert tensors_held_by(model.adapter) == listed


@every_family
def test_bfloat16_is_close_to_float32(family):
    item = last_item(family)
    exact = rows(seeded_encoder(family).adapter, item)
    rounded = rows(load_encoder(seeded_checkpoint(family), "bfloat16").adapter, item)
    assert 0 < (rounded - exact).abs().mean() < 0.03 * exact.abs().mean()


@pytest.mark.parametrize(
    ("family", "file", "change", "message"),
    [
        ("llava", "config", {"vision_feature_layer": [-2, -1]}, "vision_feature_layer"),
        ("llava", "preprocessor_config", {"do_pad": True}, "do_pad"),
        ("gemma3", "preprocessor_config", {"do_resize": False}, "do_resize"),
        ("gemma3", "preprocessor_config", {"size": {"height": 9, "width": 9}}, "size"),
        ("internvl", "config", {"downsample_ratio": 0.25}, "downsample_ratio"),
        ("internvl", "preprocessor_config", {"size": {"height": 56, "width": 56}}, "size"),
        ("gemma4", "processor_config", {"image_processor": {"patch_size": 8}}, "patch_size to 8"),
        ("gemma4", "config", {"vision_config": None}, "vision_config"),
        ("llava", "config", {"projector_hidden_act": "relu"}, "projector_hidden_act to 'relu'"),
        ("internvl", "config", {"projector_hidden_act": "relu"}, "projector_hidden_act to 'relu'"),
        ("qwen2_audio", "preprocessor_config", {"dither": 0.1}, "dither"),
        ("qwen2_vl", "config", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("qwen2_vl", "config", {"vision_config": {"depth": "two"}}, "malformed.*depth"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(
    tmp_path, family, file, change, message
):
    path = shutil.copytree(seeded_checkpoint(family), tmp_path / "model") / f"{file}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(StartupError, match=message):
        load_encoder(path.parent)


def test_saved_position_ids_are_no_left_over_weight_but_another_name_for_one_is(tmp_path):
    folder = shutil.copytree(seeded_checkpoint("llava"), tmp_path / "model")

    def add(name):
        shard = folder / "model-00001-of-00002.safetensors"
        save_file(load_file(shard) | {name: torch.arange(26)[None]}, folder / "edited")
        (folder / "edited").replace(shard)

    add("vision_tower.vision_model.embeddings.position_ids")
    item = last_item("llava")
    assert torch.equal(
        rows(load_encoder(folder).adapter, item), rows(seeded_encoder("llava").adapter, item)
    )
    add("vision_tower.post_layernorm.bias")
    with pytest.raises(
        StartupError, match=r"'vision_tower\.post_layernorm\.bias', that its config"
    ):
        load_encoder(folder)
