"""The activations that the kernels have. This loads no torch, so the engine may import it."""

from typing import Literal

Activation = Literal["silu", "gelu_tanh", "gelu", "quick_gelu", "sigmoid"]

BY_CONFIG_NAME: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}
