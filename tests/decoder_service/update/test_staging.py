"""Which checkpoints an update takes, and that a refusal touches nothing."""

import os
import shutil
from functools import partial
from tempfile import TemporaryDirectory

import huggingface_hub
import psutil
import pytest
import torch
from transformers import AutoModelForImageTextToText

from shared.model import snapshot
from splitserve import InvalidRequestError, StructuredOutputs
from tests.support.encoders import asynchronous
from tests.support.faults import question
from tests.support.updates import (
    QUESTIONS,
    edit_json,
    fresh,
    rewrite,
    served_by,
    trained,
    whole_server,
)

NORM = "model.text_model.layers.3.input_layernorm.weight"
TOWER_NORM = "model.vision_model.post_layernorm.weight"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def weights(change):
    return lambda folder: rewrite(folder / "model.safetensors", change)


def setting(file, section, **values):
    return lambda folder: edit_json(folder / file, lambda saved: saved[section].update(values))


DAMAGES = {
    "neither a folder nor a hub name": shutil.rmtree,
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    "has no model.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "Cannot read .*model/model.safetensors": lambda folder: os.truncate(
        folder / "model.safetensors", 1_000_000
    ),
    "Cannot load the tokenizer": lambda folder: (folder / "tokenizer.json").write_text("{}"),
    f"lacks the weight '{NORM}'": weights(lambda saved: saved.pop(NORM)),
    "lacks the weight 'vision_model.post_layernorm": weights(lambda saved: saved.pop(TOWER_NORM)),
    "unknown weight 'lora'": weights(lambda saved: saved.update(lora=torch.ones(1))),
    f"'{NORM}' has the shape": weights(lambda saved: saved.update({NORM: torch.ones(3)})),
    f"'{TOWER_NORM}' has the shape": weights(
        lambda saved: saved.update({TOWER_NORM: torch.ones(3)})
    ),
    f"'{NORM}' is quantised": weights(lambda saved: saved.update({NORM: saved[NORM].char()})),
    "quantised with fp8": lambda folder: edit_json(
        folder / "config.json", lambda saved: saved.update(quantization_config=FP8)
    ),
    "gives norm_eps as 0.5": setting("config.json", "text_config", rms_norm_eps=0.5),
    "vision_config.layer_norm_eps to 0.5": setting(
        "config.json", "vision_config", layer_norm_eps=0.5
    ),
    "image_processor.rescale_factor to 0.5": setting(
        "processor_config.json", "image_processor", rescale_factor=0.5
    ),
}


def open_weight_files():
    return [file.path for file in psutil.Process().open_files() if ".safetensors" in file.path]


@asynchronous
async def test_a_checkpoint_that_does_not_fit_is_refused_before_anything_is_touched(
    tiny, tmp_path, expected, monkeypatch
):
    async with whole_server(tiny) as engine:
        await served_by(engine)
        before = engine.status()
        assert before.kv_cache.cached > 0
        monkeypatch.setattr(
            snapshot, "TemporaryDirectory", partial(TemporaryDirectory, dir=tmp_path)
        )
        for cause, damage in DAMAGES.items():
            damage(folder := trained(tmp_path / "model", "both"))
            with pytest.raises(InvalidRequestError, match=cause):
                await engine.update_weights(str(folder))
        for name in ("", "a" * 5000, "/a\0b", "~no one/model"):
            with pytest.raises(InvalidRequestError):
                await engine.update_weights(name)
        assert engine.status() == before
        assert list(tmp_path.iterdir()) == [folder] and not open_weight_files()
        assert await served_by(engine) == expected["start"]


@pytest.mark.ci
@asynchronous
async def test_both_services_find_a_hub_names_revision(tiny, tmp_path, expected, monkeypatch):
    repository = tmp_path / "models--owner--model"
    (repository / "refs").mkdir(parents=True)
    for branch, commit, step in (("main", "1" * 40, "both"), ("next", "2" * 40, "later")):
        trained(repository / "snapshots" / commit, step)
        (repository / "refs" / branch).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("fetch"))
    async with whole_server(tiny) as engine:
        for revision, step in ((None, "both"), ("next", "later")):
            await engine.update_weights("owner/model", revision)
            assert await served_by(engine) == expected[step]


@pytest.mark.ci
@asynchronous
async def test_what_save_pretrained_alone_writes_is_enough_in_any_dtype_and_shards(tiny, tmp_path):
    source, saved = trained(tmp_path / "source", "both"), tmp_path / "saved"
    model = AutoModelForImageTextToText.from_pretrained(source, dtype="bfloat16")
    model.save_pretrained(saved, max_shard_size="1MB")
    assert len(list(saved.glob("*.safetensors"))) > 1 and not list(saved.glob("*token*"))
    async with whole_server(tiny) as engine:
        before = await served_by(engine)
        await engine.update_weights(str(saved))
        after = await served_by(engine)
    for file in source.iterdir():
        if not (saved / file.name).exists() and file.suffix != ".safetensors":
            shutil.copy(file, saved)
    assert before != after == await fresh(saved)


@pytest.mark.parametrize(
    ("own", "kept"),
    [
        ((), ("tokenizer.json", "chat_template.jinja")),
        (("chat_template.json",), ("tokenizer.json",)),
        (("tokenizer_config.json",), ()),  # which may hold a template
    ],
)
def test_a_template_may_come_alone_but_a_tokenizer_brings_its_own(own, kept):
    served = {"tokenizer.json": b"old", "chat_template.jinja": b"old"}
    files = dict.fromkeys(own, b"new")
    assert snapshot.completed(files, served) == files | dict.fromkeys(kept, b"old")


@pytest.mark.ci
@asynchronous
async def test_another_tokenizer_template_and_defaults_are_taken(tiny, tmp_path):
    def swap_letters(tokenizer):
        ids = tokenizer["model"]["vocab"]
        ids["q"], ids["7"] = ids["7"], ids["q"]

    folder = trained(tmp_path, "start")
    edit_json(folder / "tokenizer.json", swap_letters)
    edit_json(folder / "generation_config.json", lambda saved: saved.update(top_k=2))
    template = folder / "chat_template.jinja"
    template.write_text("Be brief. " + template.read_text())
    only_q = question(
        "Name it.", structured_outputs=StructuredOutputs(regex="q{400}"), max_tokens=4
    )
    questions = *QUESTIONS, only_q
    async with whole_server(tiny) as engine:
        before = await served_by(engine, questions)
        await engine.update_weights(str(folder))
        after = await served_by(engine, questions)
    assert after == await fresh(folder, questions)
    [(old_ids, old_text, *_)], [(new_ids, new_text, *_)] = before.answers[-1], after.answers[-1]
    assert old_text == new_text == "qqqq" and old_ids != new_ids
