"""Each format's own library quantises a weight, packs it, and says what the result stands for.

A quantiser takes a weight's name and values, and returns the tensors to store and the float32 that
the library reads back from them. AutoAWQ and AutoGPTQ are installed as CONTRIBUTING.md says.
"""

import sys
import zlib
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch


class FineGrainedFP8:
    def __init__(self, block):
        self.config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        self.config["weight_block_size"] = block

    def __call__(self, name, weight):
        from transformers import FineGrainedFP8Config
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

        owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(**self.config))
        stored = Fp8Quantize(owner).convert({name: weight})
        parts = {"weight": stored[name], "weight_scale_inv": stored[name + "_scale_inv"]}
        return stored, Fp8Dequantize(owner).convert(parts)["weight"]


class CompressedTensors:
    """Its scales are rounded to bfloat16, as those of a bfloat16 model are."""

    def __init__(self, format, inputs=None, **weights):
        group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
        self.config = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
        self.config |= {"format": format, "config_groups": {"group_0": group}}

    def __call__(self, name, weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationConfig
        from compressed_tensors.quantization.utils import calculate_qparams

        if weight.ndim == 3:  # stacked experts, which have been published without their shape
            each, values = zip(*(self("weight", matrix) for matrix in weight), strict=True)
            keys = each[0].keys() - {"weight_shape"}
            stored = {key: torch.stack([parts[key] for parts in each]) for key in keys}
            return {key.replace("weight", name): stored[key] for key in keys}, torch.stack(values)

        scheme = QuantizationConfig(**self.config).config_groups["group_0"]
        args, (outputs, inputs) = scheme.weights, weight.shape
        block = args.block_structure or (
            outputs if args.strategy == "tensor" else 1,
            args.group_size or inputs,
        )
        low, high = (
            sign * torch.max_pool2d(sign * weight[None], block, ceil_mode=True)[0]
            for sign in (-1, 1)
        )
        if args.strategy == "tensor":
            low, high = low[0], high[0]
        scale, zero = calculate_qparams(low, high, args)
        state = {"weight": weight, "weight_scale": scale.bfloat16(), "weight_zero_point": zero}
        if scheme.input_activations and not scheme.input_activations.dynamic:
            state["input_scale"] = torch.tensor([0.05])
        compressor = BaseCompressor.get_value_from_registry(self.config["format"])
        stored = compressor.compress(state, scheme)
        exact = stored | {"weight_scale": stored["weight_scale"].float()}
        return _named(name, stored), compressor.decompress(exact, scheme)["weight"]


class AutoAWQ:
    """Without AWQ's search for better scales, which changes no layout."""

    def __init__(self, group_size):
        self.config = {"quant_method": "awq", "bits": 4, "group_size": group_size}
        self.config |= {"version": "gemm", "zero_point": True}

    def __call__(self, name, weight):
        gemm, size = _bare_import("awq.modules.linear.gemm"), self.config["group_size"]
        groups = weight.unflatten(1, (-1, size))
        low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
        scales = ((high - low) / 15).half().float()
        zeros = (-low / scales).round().clamp(0, 15)
        rounded = ((groups / scales).round() + zeros).clamp(0, 15).sub(zeros).mul(scales)
        layer = gemm.WQLinear_GEMM.from_linear(
            _linear(rounded.flatten(1)), 4, size, False, scales[..., 0].T, zeros[..., 0].T
        )
        values = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, size)
        return _named(name, layer.state_dict()), values.T


class AutoGPTQ:
    """The whole algorithm, on noise. As in a model, layers with one input get one order."""

    def __init__(self, **options):
        self.config = {"quant_method": "gptq", **options}

    def __call__(self, name, weight):
        algorithm = _bare_import("auto_gptq.quantization.gptq")
        packing = _bare_import("auto_gptq.nn_modules.qlinear.qlinear_cuda")
        bits, size = self.config["bits"], self.config["group_size"]
        linear, (outputs, inputs) = _linear(weight), weight.shape
        noise = torch.Generator().manual_seed(zlib.crc32(name.rsplit(".", 2)[0].encode()))
        gptq = algorithm.GPTQ(linear)
        gptq.quantizer.configure(bits, perchannel=True, sym=self.config["sym"])
        gptq.add_batch(torch.randn(2 * inputs, inputs, generator=noise), None)
        with mock.patch("torch.cuda.synchronize"):
            found = gptq.fasterquant(group_size=size, actorder=self.config["desc_act"])
        layer = packing.QuantLinear(bits, size, inputs, outputs, bias=True)
        layer.pack(linear, *found)
        stored = layer.state_dict() | {"scales": layer.scales.half()}
        layer.scales = stored["scales"].float()
        return _named(name, stored), layer(torch.eye(inputs)).T


def _linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
    return layer


def _named(name, tensors):
    return {name.removesuffix("weight") + key: tensor for key, tensor in tensors.items()}


def _bare_import(name):
    """Without running its packages' `__init__`, which need an older transformers."""
    parts = name.split(".")
    for package in (".".join(parts[:end]) for end in range(1, len(parts))):
        if package not in sys.modules:
            if (spec := find_spec(package)) is None:
                pytest.skip(f"{package} is not installed")
            sys.modules[package] = module_from_spec(spec)
    return import_module(name)
