"""A seeded checkpoint of every family, made with transformers' own classes."""

import fcntl
import functools
import hashlib
import json
import os
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.support.recipes import RECIPES

FAMILIES = {name: recipe.kinds for name, recipe in RECIPES.items()}

_SOURCES = ("families.py", "recipes/*.py", "vocabularies.py", "tiny_model.py")
_OFFSET_NORMS = ("Gemma3RMSNorm", "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm")


def seeded_checkpoint(name, resaved=False):
    """The checkpoint's folder. It is built once, and shared by all processes: do not change it.

    It has the config, weight names and shards of the family's published checkpoints. The `resaved`
    one holds the same model under the names that transformers uses today.
    """
    folder = built_once(name, functools.partial(build_checkpoint, name, RECIPES[name]))
    return folder / ("resaved" if resaved else "published")


def built_once(name, build, *sources):
    """A folder that `build` has filled. A change to one of `sources` gives a new one."""
    key = hashlib.sha256(version("transformers").encode())
    for pattern in *_SOURCES, *sources:
        for source in sorted(Path(__file__).parent.glob(pattern)):
            key.update(source.read_bytes())
    cache = Path(tempfile.gettempdir()) / f"splitserve-tests-{os.getuid()}" / key.hexdigest()[:16]
    folder = cache / name
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                draft = cache / f"{name}.draft"
                shutil.rmtree(draft, ignore_errors=True)
                build(draft)
                draft.rename(folder)
    return folder


@functools.cache
def reference_model(name):
    """What transformers loads from the checkpoint, in float32."""
    import transformers

    model, loading = getattr(transformers, RECIPES[name].model_class).from_pretrained(
        seeded_checkpoint(name), dtype="float32", output_loading_info=True
    )
    assert not any(loading.values()), loading
    return model.requires_grad_(False)


def build_checkpoint(name, recipe, folder):
    import transformers

    published, resaved = folder / "published", folder / "resaved"
    published.mkdir(parents=True)
    token_id = recipe.vocabulary.save(published).token_to_id
    config = {
        key: token_id(value) if key.endswith(("_token_id", "_token_index")) else value
        for key, value in recipe.config.items()
    }
    config |= {"model_type": name.partition("-")[0], "architectures": [recipe.model_class]}
    config |= {"torch_dtype": "float32"}
    files = {
        "config.json": config,
        "generation_config.json": {"eos_token_id": [token_id(end) for end in recipe.ends]},
        **recipe.files,
    }
    if recipe.kinds and name != "qwen2_audio":  # whose processor has a template of its own
        files["chat_template.json"] = {"chat_template": recipe.vocabulary.template}
    for file, content in files.items():
        (published / file).write_text(json.dumps(content))

    model = getattr(transformers, recipe.model_class)(
        transformers.AutoConfig.from_pretrained(published)
    )
    model.generation_config = transformers.GenerationConfig.from_pretrained(published)
    _seed(model.requires_grad_(False), recipe, list(map(token_id, recipe.vocabulary.controls)))
    shutil.copytree(published, resaved)
    model.save_pretrained(resaved, save_original_format=False)
    _save_shards(model, recipe, published)


def _seed(model, recipe, controls):
    """transformers' own initial weights are so small that a model ignores its context."""
    import torch

    random = torch.Generator().manual_seed(0)
    for module_name, module in model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            weight.normal_(generator=random)
            if name == "A_log":
                # Memories of 3 to 1,000 tokens. A head with less reads almost nothing whenever a
                # random query misses its key, and its norm then magnifies float32's rounding.
                weight.copy_(torch.linspace(-1, -7, len(weight)))
            elif weight.ndim == 1:
                one_is_added = type(module).__name__ in _OFFSET_NORMS
                weight.mul_(0.1).add_(name == "weight" and not one_is_added)
            else:
                gain = 1.5 if module_name.endswith(("q_proj", "k_proj")) else 1.0
                terms = weight.shape[-1] if module_name.endswith("experts") else weight[0].numel()
                weight.mul_(gain * terms**-0.5)
    recipe.reseed(model, random)
    # Greedy answers seldom end early or hold control tokens.
    model.lm_head.weight.mul_(2.0)[controls] *= 0.3


def _save_shards(model, recipe, folder):
    from safetensors.torch import save_file

    def old(name):
        old_names = recipe.old_names
        prefix = next(filter(name.startswith, old_names), None)
        return old_names[prefix] + name.removeprefix(prefix) if prefix else name

    saved = model.state_dict()
    weights = [
        stored
        for name, weight in (*model.named_parameters(), *model.named_buffers())
        if name in saved
        for stored in recipe.old_layout(old(name), weight.data).items()
    ]
    file_of = {}
    for index in range(2):
        file, shard = f"model-0000{index + 1}-of-00002.safetensors", dict(weights[index::2])
        save_file(shard, folder / file, metadata={"format": "pt"})
        file_of |= dict.fromkeys(shard, file)
    index = {"metadata": {}, "weight_map": file_of}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
