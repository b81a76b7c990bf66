"""A checkpoint's weights under the names that they had before they were quantised."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from shared.model.checkpoint import Checkpoint
from shared.model.quantization.scheme import read_scheme

if TYPE_CHECKING:
    from torch import Tensor

    from shared.model.quantization.layouts import QuantizedTensor

Parts = dict[str, str]  # the names of a weight's tensors, by role

# AWQ and GPTQ put these in place of `weight`. The others add those to the weight's name.
_IN_PLACE = {"qweight": "words", "scales": "scales", "qzeros": "zeros", "g_idx": "groups"}
_ADDED = {
    "": "codes",
    "_packed": "words",
    "_scale": "scales",
    "_scale_inv": "scales",  # which also multiplies the codes
    "_zero_point": "zeros",
    "_g_idx": "groups",
    "_shape": "shape",
}
# For rounding activations and the KV cache, which are not rounded here.
_UNUSED = (
    *(f".{of}_{part}" for of in ("input", "output", *"qkv") for part in ("scale", "zero_point")),
    *(".kv_scale", ".prob_scale", ".input_scale_ub", "activation_scale"),
)


class StoredWeights:
    """Only reading a weight imports torch."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.scheme = read_scheme(checkpoint.config)
        self._checkpoint, self._quantized = checkpoint, dict[str, Parts]()
        self.names = set(checkpoint.names())
        if self.scheme:
            find = _in_place if self.scheme.method in ("awq", "gptq") else _added
            self._quantized = dict(find(self.names))
            self.names -= {name for parts in self._quantized.values() for name in parts.values()}
            self.names -= {name for name in self.names if name.endswith(_UNUSED)}
            self.names |= self._quantized.keys()

    @property
    def spare_biases(self) -> set[str]:
        """AutoGPTQ has saved a bias of zeros for each quantised layer that has none."""
        if not self.scheme or self.scheme.method != "gptq":
            return set()
        return {name.removesuffix("weight") + "bias" for name in self._quantized}

    def shape(self, name: str) -> tuple[int, ...]:
        """That of its codes, if it is quantised. They may be packed."""
        parts = self._quantized.get(name, {})
        return self._checkpoint.shape(parts.get("words", name))

    def read(self, name: str) -> "Tensor | QuantizedTensor":
        if self.scheme is None or name not in self._quantized:
            return self._tensor(name)
        from shared.model.quantization import layouts

        parts = {role: self._tensor(own) for role, own in self._quantized[name].items()}
        with layouts.naming(name):
            return layouts.read(self.scheme, parts)

    def floats(self, name: str) -> "Tensor":
        """A quantised one is widened to float32."""
        from torch import Tensor

        weight = self.read(name)
        return weight if isinstance(weight, Tensor) else weight.widened()

    @cached_property
    def _tensor(self) -> "Callable[[str], Tensor]":
        return self._checkpoint.reader()


def _in_place(names: Collection[str]) -> Iterator[tuple[str, Parts]]:
    for module in (name.removesuffix("qweight") for name in names if name.endswith(".qweight")):
        yield module + "weight", _present(names, module, _IN_PLACE)


def _added(names: Collection[str]) -> Iterator[tuple[str, Parts]]:
    for name in names:
        weight = name.removesuffix("_inv").removesuffix("_scale")
        if weight != name and (weight in names or weight + "_packed" in names):
            yield weight, _present(names, weight, _ADDED)


def _present(names: Collection[str], stem: str, roles: dict[str, str]) -> Parts:
    return {role: stem + ending for ending, role in roles.items() if stem + ending in names}
