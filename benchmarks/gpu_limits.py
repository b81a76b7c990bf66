"""What a GPU can do at best: a large copy, and a step's products and attention in one CUDA graph.

The step leaves out norms, rotation, activations and sampling. So no server that is built on cuBLAS
and torch's attention can beat it, however well it fuses the rest. On a CPU all runs without graphs.
"""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

Work = Callable[[], object]

_ATTENTION = (
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
)
_REPEATS = 5


def seconds(work: Work, place: torch.device) -> float:
    """The mean of a few runs in a row."""
    synchronize = functools.partial(torch.get_device_module(place).synchronize, place)
    synchronize()
    began = time.perf_counter()
    for _ in range(_REPEATS):
        work()
    synchronize()
    return (time.perf_counter() - began) / _REPEATS


def copy_bytes_per_s(size: int, place: torch.device) -> float:
    """Counts the bytes read and the bytes written."""
    source, target = torch.ones(2, size, dtype=torch.uint8, device=place)
    return 2 * size / seconds(lambda: target.copy_(source), place)


class LibraryStep:
    """The language model of one of transformers' Qwen3-VL models, whose weights it shares."""

    def __init__(self, model: Any) -> None:
        self._config = model.config.text_config
        self._head = model.lm_head.weight
        self._layers = [
            (
                _joined(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
                layer.self_attn.o_proj.weight,
                _joined(layer.mlp.gate_proj, layer.mlp.up_proj),
                layer.mlp.down_proj.weight,
            )
            for layer in model.model.language_model.layers
        ]

    def bytes_read(self, context: int) -> int:
        """By a step of one stream: each weight of a product, and the stream's keys and values."""
        weights = sum(weight.nbytes for layer in self._layers for weight in layer)
        row = self._config.num_key_value_heads * self._config.head_dim * self._head.itemsize
        return weights + self._head.nbytes + 2 * len(self._layers) * context * row

    def decode(self, streams: int, context: int) -> Work:
        config = self._config
        shape = (streams, config.num_key_value_heads, context, config.head_dim)
        caches = [self._random(2, *shape) for _ in self._layers]
        # The heads that share a KV head go in as its rows, so that it is read once.
        group = config.num_attention_heads // config.num_key_value_heads
        q = self._random(streams, config.num_key_value_heads, group, config.head_dim)
        return self._step(streams, streams, lambda i: scaled_dot_product_attention(q, *caches[i]))

    def prefill(self, tokens: int) -> Work:
        config = self._config
        q = self._random(1, config.num_attention_heads, tokens, config.head_dim)
        k, v = self._random(2, 1, config.num_key_value_heads, tokens, config.head_dim)
        return self._step(
            tokens,
            1,
            lambda _: scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        )

    def _step(self, rows: int, sampled: int, attend: Callable[[int], object]) -> Work:
        inputs = [self._random(rows, weight.shape[1]) for weight in self._layers[0]]

        def step() -> None:
            for index, weights in enumerate(self._layers):
                attend(index)
                for x, weight in zip(inputs, weights, strict=True):
                    linear(x, weight)
            linear(inputs[0][:sampled], self._head)

        return step

    def _random(self, *shape: int) -> torch.Tensor:
        return self._head.new_empty(shape).normal_()


def fastest(step: Work, place: torch.device) -> tuple[str, Work]:
    """The name of the attention with which `step` is fastest, and the step captured with it."""
    forms = {}
    for backend in _ATTENTION:
        # A backend that does not take these shapes warns, and then raises.
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError):
            forms[backend.name.lower()] = _captured(sdpa_kernel(backend)(step), place)
    if not forms:
        raise SystemExit("None of torch's fused attentions ran this step.")
    return min(forms.items(), key=lambda form: seconds(form[1], place))


def _captured(work: Work, place: torch.device) -> Work:
    work()  # libraries choose kernels and take workspaces, which they cannot while being captured
    if place.type != "cuda":
        return work
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    graph.replay()
    return lambda inputs=work: graph.replay()  # a graph does not keep its inputs alive


def _joined(*layers: torch.nn.Linear) -> torch.Tensor:
    """One matrix for one product. The layers' weights become views of it."""
    whole = torch.cat([layer.weight for layer in layers])
    parts = whole.split([layer.out_features for layer in layers])
    for layer, part in zip(layers, parts, strict=True):
        layer.weight.data = part
    return whole
