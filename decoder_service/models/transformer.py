"""The transformer: one stage's layers, over the closed set of operations, on fixed buffers.

A rank computes its own columns of every product from whole inputs, and `gather` fills in the
other ranks' columns. Nothing is summed across ranks, so their number cannot change a bit.
"""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from decoder_service.models.block import AllGather, Call, ForwardBatch
from decoder_service.models.layer import Caches
from decoder_service.models.program import Gather, Program, compile_program
from decoder_service.models.shard import Shard
from decoder_service.models.spec import ModelSpec
from decoder_service.models.weights import Weights
from shared.ops import AttentionMetadata, Ops

LOGIT_ROWS = 64  # the most rows whose logits exist at once
_CAPTURES = 128  # each holds a few KiB for every layer


class Transformer:
    """The caller fills the first rows of `rows`, `angles` and `hidden`, which `forward` updates.

    A *deep* step has rows with `features`, which are added after the first layers of the model.
    """

    def __init__(
        self,
        spec: ModelSpec,
        shard: Shard,
        weights: Weights,
        caches: Caches,
        rows: AttentionMetadata,
        angles: Tensor,  # as `Rotary` fills them
        ops: Ops,
        gather: Gather,
    ) -> None:
        self._spec, self._shard, self._weights, self._caches = spec, shard, weights, caches
        self._rows, self._angles, self._ops, self._gather = rows, angles, ops, gather
        self._hidden_columns = shard.columns(spec.hidden_size)

        def buffer(width: int, operand: bool = False, height: int = len(rows.slots)) -> Tensor:
            dtype = ops.operand_dtype(weights.dtype) if operand else torch.float32
            return torch.empty(height, width, dtype=dtype, device=ops.device)

        self.hidden = buffer(spec.hidden_size)
        self.features = {  # by the layer that they follow, here or on a later stage
            index: buffer(spec.hidden_size)
            for index in range(shard.layers(spec).start, spec.deep_layers)
        }
        shapes = {name: shape for each in weights.layers for name, shape in each.buffers().items()}
        self._buffers = {name: buffer(*shape) for name, shape in shapes.items()}
        self._picked = buffer(spec.hidden_size, height=LOGIT_ROWS)
        self._logits = buffer(spec.vocab_size, height=LOGIT_ROWS if shard.last else 0)
        self._program = functools.lru_cache(_CAPTURES)(self._compile)

    def close(self) -> None:
        """Its programs refer to it, so without this its memory would outlast its last user."""
        del self._program

    def embed(self, tokens: Tensor, deep: bool) -> None:
        """Start the first rows of `hidden` from these token ids, with no features."""
        table, count = self._weights.embedding, tokens.shape[0]
        assert table is not None
        hidden = self.hidden[:count]
        hidden[:, self._hidden_columns.own] = table.index_select(0, tokens)
        self._gather(hidden, self._hidden_columns)
        if self._spec.embedding_scale != 1:  # rounded to the dtype, as it was in training
            hidden *= torch.tensor(self._spec.embedding_scale, dtype=table.dtype).item()
        if deep:
            for features in self.features.values():
                features[:count] = -0.0  # adding it changes no bit, while 0.0 would change -0.0

    def incoming(self, count: int, deep: bool) -> dict[str, Tensor]:
        """What this stage takes from the one before, for `count` rows."""
        return self._activations(count, deep, self._weights.layers[0].index)

    def outgoing(self, count: int, deep: bool) -> dict[str, Tensor]:
        """What it hands to the next."""
        return self._activations(count, deep, self._weights.layers[-1].index + 1)

    def forward(self, count: int, deep: bool) -> None:
        """Run the first `count` rows through this stage's layers, and write their KV."""
        layers, done = self._weights.layers, 0
        while deep and done < len(layers) and layers[done].index in self.features:
            self._program(self._layer_calls, count, done, done + 1)()
            self.hidden[:count] += self.features[layers[done].index][:count]
            done += 1
        if done < len(layers):
            self._program(self._layer_calls, count, done, len(layers))()

    def logits(self, rows: list[int]) -> Tensor:
        """[len(rows), vocabulary] for up to `LOGIT_ROWS` rows of `hidden`, until the next call."""
        count = len(rows)
        in_place = rows == list(range(count))  # as when every sequence is generating
        if not in_place:
            indices = torch.tensor(rows, device=self._ops.device)
            torch.index_select(self.hidden, 0, indices, out=self._picked[:count])
        self._program(self._head_calls, count, in_place)()
        return self._logits[:count]

    def _activations(self, count: int, deep: bool, first_layer: int) -> dict[str, Tensor]:
        tensors = {"hidden": self.hidden[:count]}
        if deep:
            for index in range(first_layer, self._spec.deep_layers):
                tensors[f"features {index}"] = self.features[index][:count]
        return tensors

    def _compile(self, calls: Callable[..., Iterator[Call]], *arguments: int) -> Program:
        return compile_program(calls(*arguments), self._ops.capture, self._gather)

    def _layer_calls(self, count: int, start: int, stop: int) -> Iterator[Call]:
        rows = self._rows
        batch = ForwardBatch(
            self._ops,
            AttentionMetadata(
                rows.page_table,
                rows.slots[:count],
                rows.positions[:count],
                rows.last_visible[:count],
            ),
            [(pair[:, 0], pair[:, 1]) for pair in self._angles[:count].unbind(1)],
            {name: buffer[:count] for name, buffer in self._buffers.items()},
        )
        for index in range(start, stop):
            layer = self._weights.layers[index]
            yield from layer.calls(batch, self._caches[index], self.hidden[:count])

    def _head_calls(self, count: int, in_place: bool) -> Iterator[Call]:
        head, ops = self._weights.head, self._ops
        assert head is not None
        hidden = (self.hidden if in_place else self._picked)[:count]
        normed, logits = self._buffers["normed"][:count], self._logits[:count]
        columns = self._shard.columns(self._spec.vocab_size)
        yield functools.partial(ops.norm, hidden, head.norm, normed, self._spec.norm_eps)
        yield functools.partial(ops.linear, normed, head.output, logits[:, columns.own])
        yield AllGather(logits, columns)
