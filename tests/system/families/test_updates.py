"""Each family takes new weights in place, from a checkpoint with other names and shards."""

import shutil

import pytest

from tests.support.encoders import asynchronous
from tests.support.families import FAMILIES, seeded_checkpoint
from tests.support.family_engines import request_of
from tests.support.media_cases import Case, File
from tests.support.updates import fresh, noise_for, rewrite, served_by, whole_server

SHAPES = {"image": ((200, 90),), "video": (4, 2, (64, 64)), "audio": (1.5,)}
IN_CI = ("qwen3_moe", "qwen3_vl")  # experts, and a tower that feeds several layers


def tier_of(family):
    return pytest.param(family, marks=pytest.mark.ci if family in IN_CI else pytest.mark.long)


def disturb(weights):
    for name, weight in weights.items():
        weights[name] = weight + noise_for(weight, seed=1)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.long)])
@pytest.mark.parametrize("family", list(map(tier_of, FAMILIES)))
@asynchronous
async def test_after_an_update_every_weight_is_the_new_one(family, dtype, tmp_path):
    old = shutil.copytree(seeded_checkpoint(family), tmp_path / "old")
    new = seeded_checkpoint(family, resaved=True)
    for shard in old.glob("*.safetensors"):
        rewrite(shard, disturb)
    subjects = "The house is red. " * 6, *(File(kind, 1, SHAPES[kind]) for kind in FAMILIES[family])
    questions = [request_of(Case((each, "Why?")), max_tokens=4, logprobs=1) for each in subjects]
    flags = {"dtype": dtype, "media": bool(FAMILIES[family]), "max_model_len": 256}

    async with whole_server(old, **flags) as engine:
        before = await served_by(engine, questions)
        await engine.update_weights(str(new))
        after = await served_by(engine, questions)
    assert after == await fresh(new, questions, **flags)
    assert all(map(list.__ne__, before.answers, after.answers))
