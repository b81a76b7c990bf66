"""Seeded checkpoints in each quantised format, and the floats that each one stands for."""

import json
import re
import shutil
from dataclasses import dataclass, replace

import torch
from safetensors.torch import save_file

from decoder_service.models import describe_model
from decoder_service.models.shard import Shard
from decoder_service.models.weights import load_weights
from shared.model.checkpoint import Checkpoint
from shared.model.quantization.stored import StoredWeights
from shared.ops import load_ops
from tests.support.families import build_checkpoint, built_once
from tests.support.quantizers import AutoAWQ, AutoGPTQ, CompressedTensors, FineGrainedFP8
from tests.support.recipes import RECIPES

LAYERS = r"(?!.*(visual|vision)).*layers.*(_proj|_proj_qkv|_proj_z)(\.weight)?"
_EVERY_MATRIX = r".*(_proj|\.qkv|\.proj|fc\d|\.gate|lm_head|embed_tokens)(?<!embed\.proj)\.weight"
_FP8 = {"type": "float", "num_bits": 8}
_INT8 = {"type": "int", "num_bits": 8}
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
_BY_TOKEN = {"strategy": "token", "dynamic": True}
# Whole groups, as the libraries need, but an odd number of them; and fewer experts.
_SIZES = {"intermediate_size": 160, "moe_intermediate_size": 96, "num_experts": 6}
_SIZES |= {"shared_expert_intermediate_size": 48}


@dataclass(frozen=True)
class Format:
    family: str
    quantizer: object
    names: str = LAYERS  # a pattern for the weights that are quantised


FORMATS = {
    "fp8 blocks, stacked experts": Format("qwen3_vl_moe", FineGrainedFP8([32, 32])),
    "fp8 blocks, recurrent layers": Format("qwen3_5_moe", FineGrainedFP8([16, 16])),
    "fp8 tensors": Format("qwen3", FineGrainedFP8(None)),
    "compressed int4, experts": Format(
        "qwen3_moe", CompressedTensors("pack-quantized", **_INT4, symmetric=False)
    ),
    "compressed int4, stacked experts": Format(
        "gemma4", CompressedTensors("pack-quantized", **_INT4 | {"group_size": 16})
    ),
    "compressed int8, packed": Format(
        "qwen3", CompressedTensors("pack-quantized", **_INT8, strategy="channel", symmetric=False)
    ),
    "compressed int8, static inputs": Format(
        "llama", CompressedTensors("int-quantized", _INT8, **_INT8, strategy="channel")
    ),
    "compressed fp8, every matrix": Format(
        "qwen2_5_vl",
        CompressedTensors("float-quantized", _FP8 | _BY_TOKEN, **_FP8, strategy="channel"),
        _EVERY_MATRIX,
    ),
    "compressed fp8, cut blocks": Format(
        "qwen3_moe",
        CompressedTensors("float-quantized", **_FP8, strategy="block", block_structure=[48, 64]),
    ),
    "awq, experts": Format("qwen3_moe", AutoAWQ(32)),
    "awq, pictures": Format("qwen2_vl", AutoAWQ(32)),
    "gptq int4, act-order, experts": Format(
        "qwen3_moe", AutoGPTQ(bits=4, group_size=32, sym=False, desc_act=True)
    ),
    "gptq int8, all but the keys": Format(
        "qwen2", AutoGPTQ(bits=8, group_size=-1, sym=True, desc_act=False), f"(?!.*k_proj){LAYERS}"
    ),
}


def quantized_checkpoint(name):
    """Its folder, and that of its dequantised form. Do not change them."""

    def build(draft):
        format = FORMATS[name]
        build_checkpoint(format.family, _resized(RECIPES[format.family]), draft)
        quantize(draft / "published", format.quantizer, format.names, draft)

    folder = built_once(re.sub(r"\W+", "-", name), build, "quantized.py", "quantizers.py")
    return folder / "quantized", folder / "dequantized"


def quantize(source, quantizer, names, folder):
    """Saves `source` in both forms, under `folder`."""
    checkpoint, stored, floats = Checkpoint(source), {}, {}
    for name in checkpoint.names():
        floats[name] = stored[name] = checkpoint.tensor(name)
    for name in filter(re.compile(names).fullmatch, list(floats)):
        parts, floats[name] = quantizer(name, stored.pop(name).float())
        stored = parts | stored  # a layer's own bias wins
    forms = {"quantized": (stored, {"quantization_config": quantizer.config})}
    for form, (tensors, more) in (forms | {"dequantized": (floats, {})}).items():
        shutil.copytree(source, folder / form, ignore=shutil.ignore_patterns("model*"))
        (folder / form / "config.json").write_text(json.dumps(checkpoint.config | more))
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(tensors, folder / form / "model.safetensors", metadata={"format": "pt"})


def layer_bytes(folder):
    """What the layers of a checkpoint hold when they are loaded in bfloat16."""
    checkpoint, ops = Checkpoint(folder), load_ops(torch.device("cpu"))
    source, spec = StoredWeights(checkpoint).read, describe_model(checkpoint)
    layers = load_weights(source, spec, Shard(), torch.bfloat16, ops).layers
    return sum(tensor.nbytes for layer in layers for tensor in layer.tensors())


def _resized(recipe):
    text = recipe.config.get("text_config", recipe.config)
    text = text | {name: size for name, size in _SIZES.items() if name in text}
    if "head_dim" in text:
        text["head_dim"] = max(text["head_dim"], 32)
    nested = "text_config" in recipe.config
    return replace(recipe, config=recipe.config | {"text_config": text} if nested else text)
