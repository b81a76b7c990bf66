"""The transformer: one stage's layers, over the closed set of operations, on fixed buffers.

A tensor rank computes its own columns of every product from whole inputs, and gathers the others'.
A context rank computes its own rows, and gathers the keys and values of the others'. Nothing is
summed across ranks, so their number cannot change a bit.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from decoder_service.models.cache.storage import Caches
from decoder_service.models.kv_gather import KVGather
from decoder_service.models.program import Capture, Peers, Program, compile_program
from decoder_service.models.rotary import Rotary
from decoder_service.models.shard import Shard
from decoder_service.models.spec import ModelSpec
from decoder_service.models.sublayer import AllGather, BufferShape, Call, ForwardBatch
from decoder_service.models.weights import Weights
from shared.ops import AttentionMetadata, Ops, Routing
from shared.ops.states import StateMetadata

_CAPTURES = 128  # each holds a few KiB for every layer


@dataclass(frozen=True, slots=True)
class ModelInputs:
    """Integer tensors that stay in place on the device. A step fills the first of their rows."""

    tokens: Tensor  # [slots, positions]
    page_tables: Tensor  # [tables, slots, pages]
    metadata: AttentionMetadata  # with the first of them
    rotary_positions: Tensor  # [axes, rows]
    state_offsets: Tensor  # [entries, the pieces of all recurrent layers]
    states: StateMetadata | None
    shares: Tensor | None  # [context ranks, slots and positions, rows], if there are several


class Transformer:
    """`hidden` comes from `embed` or from the stage before, and `forward` updates it.

    A *deep* step has rows with `features`, which are added after the first layers of the model.
    In a *divided* step, the first rows are this context rank's share, and `shares` has the others'.
    """

    def __init__(
        self,
        spec: ModelSpec,
        shard: Shard,
        weights: Weights,
        caches: Caches,
        inputs: ModelInputs,
        logit_rows: int,
        ops: Ops,
        peers: Peers,
    ) -> None:
        self._spec, self._shard, self._weights = spec, shard, weights
        self._caches = caches.of_layers(inputs.state_offsets)
        self._inputs, self._ops, self._peers = inputs, ops, peers
        self._kv_gather = None
        if inputs.shares is not None:
            self._kv_gather = KVGather(shard, caches, inputs.shares, ops)
        max_rows = len(inputs.metadata.slots)
        self._rotary = Rotary(spec, ops, max_rows)
        # Rounded to the dtype, as it was in training.
        self._embedding_scale = torch.tensor(spec.embedding_scale, dtype=weights.dtype).item()
        self._hidden_columns = shard.columns(spec.hidden_size)

        def buffer(width: int, operand: bool = False, height: int = max_rows) -> Tensor:
            dtype = ops.operand_dtype(weights.dtype) if operand else torch.float32
            return torch.empty(height, width, dtype=dtype, device=ops.device)

        self.hidden = buffer(spec.hidden_size)
        self.features = {  # by the layer that they follow, here or on a later stage
            index: buffer(spec.hidden_size)
            for index in range(shard.layers(spec).start, spec.deep_layers)
        }
        needs = [layer.buffers() for layer in weights.layers]
        if weights.per_layer is not None:
            needs.append(weights.per_layer.buffers())
        widest = dict(sorted(entry for need in needs for entry in need.items()))
        self._buffers = {name: buffer(*shape) for name, shape in widest.items()}
        self._routing = None
        if experts := spec.experts:
            self._routing = Routing.empty(max_rows, experts.chosen, experts.count, ops.device)
        self._picked = buffer(spec.hidden_size, height=logit_rows)
        self._logits = buffer(spec.vocab_size, height=logit_rows)
        self._program = functools.lru_cache(_CAPTURES)(self._compile)
        self._graphs: dict[tuple[int, bool], Program] = {}  # of all layers, by rows and `divided`

    def close(self) -> None:
        """Its programs refer to it, so without this its memory would outlast its last user."""
        del self._program, self._graphs

    def capture_graphs(self, counts: Iterable[int], capture: Capture) -> None:
        for count, divided in product(counts, (False, True) if self._kv_gather else (False,)):
            calls = self._layer_calls(count, divided, 0, len(self._weights.layers))
            self._graphs[count, divided] = compile_program(calls, capture, self._peers)

    def embed(self, count: int, deep: bool) -> None:
        """Start the first rows of `hidden` from their tokens, with no features."""
        self._program(self._embedding_calls, count)()
        if deep:
            for features in self.features.values():
                features[:count].fill_(-0.0)  # adding it changes no bit; 0.0 would change -0.0

    def incoming(self, count: int, deep: bool) -> dict[str, Tensor]:
        """What this stage takes from the one before, for `count` rows."""
        return self._activations(count, deep, self._weights.layers[0].index)

    def outgoing(self, count: int, deep: bool) -> dict[str, Tensor]:
        """What it hands to the next."""
        return self._activations(count, deep, self._weights.layers[-1].index + 1)

    def forward(self, count: int, deep: bool, divided: bool = False) -> None:
        """Run the first `count` rows through this stage's layers, and fill their caches."""
        if not deep and (graph := self._graphs.get((count, divided))):
            graph()
            return
        layers, done = self._weights.layers, 0
        while deep and done < len(layers) and layers[done].index in self.features:
            self._program(self._layer_calls, count, divided, done, done + 1)()
            self.hidden[:count].add_(self.features[layers[done].index][:count])
            done += 1
        if done < len(layers):
            self._program(self._layer_calls, count, divided, done, len(layers))()

    def logits(self, rows: Tensor) -> Tensor:
        """[len(rows), vocabulary] for up to `logit_rows` rows of `hidden`, until the next call."""
        count = len(rows)
        torch.index_select(self.hidden, 0, rows, out=self._picked[:count])
        self._program(self._head_calls, count)()
        return self._logits[:count]

    def _activations(self, count: int, deep: bool, first_layer: int) -> dict[str, Tensor]:
        tensors = {"hidden": self.hidden[:count]}
        if deep:
            for index in range(first_layer, self._spec.deep_layers):
                tensors[f"features {index}"] = self.features[index][:count]
        return tensors

    def _compile(self, calls: Callable[..., Iterator[Call]], *arguments: int) -> Program:
        return compile_program(calls(*arguments), self._ops.capture, self._peers)

    def _metadata(self, count: int, table: int = 0) -> AttentionMetadata:
        rows, page_table = self._inputs.metadata, self._inputs.page_tables[table]
        vectors = rows.slots, rows.positions, rows.last_visible
        return AttentionMetadata(page_table, *(vector[:count] for vector in vectors))

    def _embedding_calls(self, count: int) -> Iterator[Call]:
        table, hidden = self._weights.embedding, self.hidden[:count]
        assert table is not None
        scale = self._embedding_scale / self._spec.residual_scale
        own, rows = hidden[:, self._hidden_columns.own], self._metadata(count)
        yield functools.partial(self._ops.embed, table, self._inputs.tokens, rows, own, scale)
        yield AllGather(hidden, self._hidden_columns)

    def _layer_calls(self, count: int, divided: bool, start: int, stop: int) -> Iterator[Call]:
        angles, routing = self._rotary.angles(count), self._routing and self._routing.first(count)
        states = self._inputs.states and self._inputs.states.first(count)
        tables = [self._metadata(count, table) for table in range(len(self._inputs.page_tables))]
        gather_kv = self._kv_gather.calls if divided and self._kv_gather else None

        def batch(shapes: dict[str, BufferShape], table: int = 0) -> ForwardBatch:
            buffers = {name: self._buffers[name][:count, : s.width] for name, s in shapes.items()}
            return ForwardBatch(
                self._ops, tables[table], states, angles, buffers, routing, gather_kv
            )

        hidden, per_layer = self.hidden[:count], self._weights.per_layer
        if not start:
            yield from self._rotary.calls(self._inputs.rotary_positions[:, :count])
            if per_layer:
                yield from per_layer.calls(batch(per_layer.buffers()), self._inputs.tokens, hidden)
        for layer in self._weights.layers[start:stop]:
            cache, table = self._caches[layer.index]
            yield from layer.calls(batch(layer.buffers(), table), cache, hidden)

    def _head_calls(self, count: int) -> Iterator[Call]:
        head, ops = self._weights.head, self._ops
        assert head is not None
        hidden = self._picked[:count]
        normed, logits = self._buffers["normed"][:count], self._logits[:count]
        columns = self._shard.columns(self._spec.vocab_size)
        yield functools.partial(ops.norm, hidden, head.norm, normed, self._spec.hidden_eps)
        yield functools.partial(ops.linear, normed, head.output, logits[:, columns.own])
        if cap := self._spec.logit_cap:
            yield functools.partial(ops.soft_cap, logits[:, columns.own], cap)
        yield AllGather(logits, columns)
