import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import huggingface_hub
import psutil
import pytest
import torch
from blake3 import blake3
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import save_file

from shared.model.checkpoint import Checkpoint
from splitserve.protocol.errors import StartupError

WEIGHTS = {"a": torch.arange(6.0).view(2, 3), "b": torch.ones(4, dtype=torch.bfloat16)}


def save(folder, weights=WEIGHTS, sharded=False, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text("{}")
    if sharded:
        files = {name: f"model-{name}.safetensors" for name in weights}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        for name, file in files.items():
            save_file({name: weights[name]}, folder / file)
    else:
        save_file(weights, folder / "model.safetensors")
    return Checkpoint(folder)


@pytest.mark.parametrize("sharded", [False, True])
def test_weights_are_read_as_stored_and_leave_no_file_mapped(tmp_path, sharded):
    checkpoint = save(tmp_path, sharded=sharded)
    read = {name: checkpoint.tensor(name) for name in checkpoint.names()}
    torch.testing.assert_close(read, WEIGHTS, rtol=0, atol=0)
    assert all(checkpoint.shape(name) == weight.shape for name, weight in WEIGHTS.items())
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_a_reader_opens_each_file_once_and_closes_it_when_it_is_dropped(tmp_path):
    def open_files():
        return [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]

    read = save(tmp_path).reader()
    torch.testing.assert_close({name: read(name) for name in WEIGHTS}, WEIGHTS, rtol=0, atol=0)
    assert len(open_files()) == 1
    del read
    assert not open_files()


def test_the_digest_follows_the_content_and_not_the_place(tmp_path):
    digest = save(tmp_path / "one", x=1).digest()
    assert Checkpoint(shutil.copytree(tmp_path / "one", tmp_path / "copy")).digest() == digest
    assert save(tmp_path / "config", x=2).digest() != digest
    assert save(tmp_path / "weights", {**WEIGHTS, "b": WEIGHTS["b"] * 2}, x=1).digest() != digest


@pytest.mark.parametrize("sharded", [False, True])
def test_files_are_hashed_again_only_when_they_were_touched(tmp_path, sharded):
    checkpoint = save(tmp_path, sharded=sharded)
    checkpoint.digest()
    with mock.patch("shared.model.checkpoint.blake3", wraps=blake3) as hashing:
        assert not checkpoint.has_changed() and hashing.call_count == 0
        os.utime(max(tmp_path.glob("*.safetensors")), (0, 0))
        assert not checkpoint.has_changed() and hashing.call_count == 1
        assert not checkpoint.has_changed() and hashing.call_count == 1


def test_a_change_shows_even_with_the_same_size_and_date_until_it_is_undone(tmp_path):
    checkpoint, weights = save(tmp_path, x=1), tmp_path / "model.safetensors"
    checkpoint.digest()
    content, before = weights.read_bytes(), weights.stat()
    time.sleep(0.02)  # a tick of the file system's clock
    weights.write_bytes(content[:-1] + b"\0")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert checkpoint.has_changed() and checkpoint.has_changed()
    weights.write_bytes(content)
    assert not checkpoint.has_changed()
    (tmp_path / "config.json").write_text('{"x": 2}')
    assert checkpoint.has_changed()


def test_the_digest_keeps_its_value_from_release_to_release(tmp_path):
    (tmp_path / "config.json").write_text('{"b": 1, "a": 2}')
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    assert Checkpoint(tmp_path).digest().startswith("d58169122bcc7868")


@pytest.mark.parametrize(
    ("config", "requested", "expected"),
    [
        ({}, "auto", "float32"),
        ({"torch_dtype": "bfloat16"}, "auto", "bfloat16"),
        ({"dtype": None, "text_config": {"dtype": "float16"}}, "auto", "float16"),
        ({"dtype": "bfloat16"}, "float32", "float32"),
    ],
)
def test_the_dtype_is_the_one_asked_for_or_the_configs(tmp_path, config, requested, expected):
    assert save(tmp_path, **config).dtype(requested) == expected


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("[1"), "Cannot read .*config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_text("x"), "Cannot read .*model"),
        (lambda folder: save(folder, {"b": WEIGHTS["b"]}), "lacks the weight 'a'"),
        (lambda folder: shutil.rmtree(folder), "neither a folder nor a hub name"),
    ],
)
def test_a_damaged_checkpoint_stops_the_start_in_one_line(tmp_path, damage, message):
    save(tmp_path)
    damage(tmp_path)
    with pytest.raises(StartupError, match=message) as raised:
        Checkpoint.resolve(str(tmp_path)).tensor("a")
    assert "\n" not in str(raised.value)


def test_the_hub_is_asked_only_for_a_model_that_is_not_wholly_cached(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--owner--model", "1" * 40
    cached = save(repository / "snapshots" / commit, sharded=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)

    asked = []

    def offline(*args, revision, **kwargs):
        asked.append(revision)
        raise OSError("no route\nand a second line")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    assert Checkpoint.resolve("owner/model").folder == cached.folder
    assert asked == [commit]  # for its defaults, which it can do without
    (cached.folder / "generation_config.json").write_text("{}")
    assert Checkpoint.resolve("owner/model").folder == cached.folder and len(asked) == 1
    (cached.folder / "model-b.safetensors").unlink()
    with pytest.raises(StartupError, match=r"Cannot download 'owner/model' \(no route\); check"):
        Checkpoint.resolve("owner/model")


@pytest.mark.parametrize(
    ("index", "fetched"),
    [
        ({"a": "layers-0.safetensors", "b": "outside[1].safetensors"}, None),
        ({"a": "model.safetensors", "b": "model_visual.safetensors"}, None),
        ({"a": "model-of-an-earlier-save.safetensors"}, dict.fromkeys("ab", "model.safetensors")),
    ],
)
def test_the_index_says_which_files_are_fetched_and_read(tmp_path, monkeypatch, index, fetched):
    hub, cached, places = tmp_path / "hub", tmp_path / ("1" * 40), fetched or index
    save(hub)
    (hub / "model.safetensors").rename(hub / "consolidated.safetensors")
    (hub / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    for file in places.values():
        save_file({name: WEIGHTS[name] for name in places if places[name] == file}, hub / file)

    def download(model, revision, **patterns):
        cached.mkdir(exist_ok=True)
        for name in filter_repo_objects([path.name for path in hub.iterdir()], **patterns):
            shutil.copy(hub / name, cached)
        return str(cached)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert sorted(Checkpoint.resolve("owner/model").names()) == ["a", "b"]
    assert {path.name for path in cached.glob("*.safetensors")} == set(places.values())


def test_only_reading_a_tensor_needs_torch(tmp_path):
    save(tmp_path)
    code = (
        "import sys, shared.region, shared.model.fingerprint as f, shared.model.checkpoint as c;"
        "checkpoint = c.Checkpoint.resolve(sys.argv[1]); checkpoint.names();"
        "print(f.fingerprint(checkpoint.digest()), 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)
    assert output.split()[1] == "False"


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../model-a.safetensors", "only safetensors files in its own folder"),
        ("pytorch_model.bin", "only safetensors files in its own folder"),
        ("model-again.safetensors", "model-a.safetensors holds 'a' too"),
    ],
)
def test_a_shard_that_lies_elsewhere_or_repeats_a_weight_is_refused(tmp_path, shard, message):
    save(tmp_path, sharded=True)
    shutil.copy(tmp_path / "model-a.safetensors", tmp_path / "model-again.safetensors")
    index = {"weight_map": {"a": "model-a.safetensors", "b": shard}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(StartupError, match=message):
        Checkpoint(tmp_path).names()


def test_a_revision_picks_its_snapshot_and_is_refused_for_a_folder(tmp_path, monkeypatch):
    repository = tmp_path / "models--owner--model"
    (repository / "refs").mkdir(parents=True)
    for branch, commit in (("main", "1" * 40), ("older", "2" * 40)):
        saved = save(repository / "snapshots" / commit, branch=branch)
        (repository / "refs" / branch).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert Checkpoint.resolve("owner/model").config == {"branch": "main"}
    assert Checkpoint.resolve("owner/model", "older").config == {"branch": "older"}
    with pytest.raises(StartupError, match="drop --revision"):
        Checkpoint.resolve(str(saved.folder), "older")
