"""The seeded Qwen3-VL, grown to the shapes of the published ones."""

import json
import shutil

import torch

from tests.support.families import seeded_checkpoint

_TEXT = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_TOWER = ("hidden_size", "intermediate_size", "depth", "deepstack_visual_indexes")
SIZES = {  # the language model, the tower, and whether the head is the embedding table
    "8B": ((4096, 12288, 36, 32), (1152, 4304, 27, [8, 16, 24]), False),
    "2B": ((2048, 6144, 28, 16), (1024, 4096, 24, [5, 11, 17]), True),
}
TINY = "tiny"  # stays as it is
_PIXELS = {"shortest_edge": 256**2, "longest_edge": 4096**2}


def sized_config(size):
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(seeded_checkpoint("qwen3_vl"))
    if size != TINY:
        text, tower, config.tie_word_embeddings = SIZES[size]
        config.text_config.update(
            dict(zip(_TEXT, text, strict=True))
            | {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936}
            | {"max_position_embeddings": 8192, "tie_word_embeddings": config.tie_word_embeddings}
        )
        config.text_config.rope_parameters["mrope_section"] = [24, 20, 20]
        config.vision_config.update(
            dict(zip(_TOWER, tower, strict=True))
            | {"num_heads": 16, "num_position_embeddings": 2304, "out_hidden_size": text[0]}
        )
    return config


def save_sized(size, folder, place):
    """Writes a checkpoint in bfloat16, and returns it as transformers' model on `place`."""
    from transformers import AutoModelForImageTextToText

    shutil.copytree(
        seeded_checkpoint("qwen3_vl"),
        folder,
        ignore=shutil.ignore_patterns("model*"),
        dirs_exist_ok=True,
    )
    config = sized_config(size)
    _fill_vocabulary(folder / "tokenizer.json", config.text_config.vocab_size)
    pictures = folder / "preprocessor_config.json"
    pictures.write_text(json.dumps(json.loads(pictures.read_text()) | {"size": _PIXELS}))
    torch.manual_seed(0)
    with place:
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="4GB")
    return model.eval().requires_grad_(False)


def _fill_vocabulary(path, size):
    """Gives every id a word, so that a server has text to write for whatever it samples."""
    tokenizer = json.loads(path.read_bytes())
    pieces = tokenizer["model"]["vocab"]
    pieces |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    pieces |= {f"\u0120w{number}": number for number in range(len(pieces), size)}
    path.write_text(json.dumps(tokenizer))
