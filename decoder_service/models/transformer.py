"""The transformer: one stage's layers, over the closed set of operations, on fixed buffers.

A rank computes its own columns of every product from whole inputs, and `gather` fills in the
other ranks' columns. Nothing is summed across ranks, so their number cannot change a bit.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from decoder_service.models.shard import Shard, Split
from decoder_service.models.spec import ModelSpec
from decoder_service.models.weights import Weights
from shared.ops import AttentionMetadata, KVCache, Ops, Weight

Gather = Callable[[Tensor, Split], None]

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
        caches: list[KVCache],
        rows: AttentionMetadata,
        angles: Tensor,  # as `Rotary` fills them
        ops: Ops,
        gather: Gather,
    ) -> None:
        self._spec, self._shard, self._weights, self._caches = spec, shard, weights, caches
        self._rows, self._angles, self._ops, self._gather = rows, angles, ops, gather

        self._hidden_columns = shard.columns(spec.hidden_size)
        self._head_columns = shard.columns(spec.heads, spec.head_dim)
        self._mlp_columns = shard.columns(spec.mlp_size)
        self._vocabulary_columns = shard.columns(spec.vocab_size)
        heads, kv_heads = shard.heads(spec), shard.kv_heads(spec)
        kv_head_of = [head // (spec.heads // spec.kv_heads) - kv_heads.start for head in heads]
        self._kv_head_of = torch.tensor(kv_head_of, dtype=torch.int32, device=ops.device)
        self._qkv_widths = [len(part) * spec.head_dim for part in (heads, kv_heads, kv_heads)]

        def buffer(width: int, height: int = len(rows.slots)) -> Tensor:
            return torch.empty(height, width, device=ops.device)

        def operand(width: int) -> Tensor:
            dtype = ops.operand_dtype(caches[0].data.dtype)
            return torch.empty(len(rows.slots), width, dtype=dtype, device=ops.device)

        self.hidden = buffer(spec.hidden_size)
        self.features = {  # by the layer that they follow, here or on a later stage
            index: buffer(spec.hidden_size)
            for index in range(shard.layers(spec).start, spec.deep_layers)
        }
        self._normed = operand(spec.hidden_size)
        self._projected = buffer(spec.hidden_size)  # only where a norm follows the projection
        self._qkv = buffer(sum(self._qkv_widths))
        self._attended = operand(spec.heads * spec.head_dim)
        self._gated = operand(spec.mlp_size)
        self._picked = buffer(spec.hidden_size, LOGIT_ROWS)
        self._logits = buffer(spec.vocab_size, LOGIT_ROWS if shard.last else 0)
        self._program = functools.lru_cache(_CAPTURES)(self._capture)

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
            self._program(self._run_layers, count, done, done + 1)()
            self.hidden[:count] += self.features[layers[done].index][:count]
            done += 1
        if done < len(layers):
            self._program(self._run_layers, count, done, len(layers))()

    def logits(self, rows: list[int]) -> Tensor:
        """[len(rows), vocabulary] for up to `LOGIT_ROWS` rows of `hidden`, until the next call."""
        count = len(rows)
        in_place = rows == list(range(count))  # as when every sequence is generating
        if not in_place:
            indices = torch.tensor(rows, device=self._ops.device)
            torch.index_select(self.hidden, 0, indices, out=self._picked[:count])
        self._program(self._run_head, count, in_place)()
        return self._logits[:count]

    def _activations(self, count: int, deep: bool, first_layer: int) -> dict[str, Tensor]:
        tensors = {"hidden": self.hidden[:count]}
        if deep:
            for index in range(first_layer, self._spec.deep_layers):
                tensors[f"features {index}"] = self.features[index][:count]
        return tensors

    def _capture(self, run: Callable[..., None], *arguments: int) -> Callable[[], object]:
        program = functools.partial(run, *arguments)
        # A gather is no operation of the backend, so it cannot be captured.
        return self._ops.capture(program) if self._shard.tensor_ranks == 1 else program

    def _run_layers(self, count: int, start: int, stop: int) -> None:
        spec, ops, gather, eps = self._spec, self._ops, self._gather, self._spec.norm_eps
        hidden, normed, qkv = self.hidden[:count], self._normed[:count], self._qkv[:count]
        attended, gated = self._attended[:count], self._gated[:count]
        projected = self._projected[:count]
        own_hidden = hidden[:, self._hidden_columns.own]
        own_projected = projected[:, self._hidden_columns.own]
        own_attended = attended[:, self._head_columns.own]
        own_gated = gated[:, self._mlp_columns.own]
        q, k, v = qkv.split(self._qkv_widths, dim=1)
        angles = [pair.unbind(1) for pair in self._angles[:count].unbind(1)]
        rows = AttentionMetadata(
            self._rows.page_table,
            self._rows.slots[:count],
            self._rows.positions[:count],
            self._rows.last_visible[:count],
        )

        def add_to_hidden(x: Tensor, weight: Weight, norm: Tensor | None) -> None:
            if norm is None:
                ops.linear(x, weight, own_hidden, residual=own_hidden)
                gather(hidden, self._hidden_columns)
            else:
                ops.linear(x, weight, own_projected)
                gather(projected, self._hidden_columns)
                ops.norm(projected, norm, hidden, eps, residual=hidden)

        layers, caches = self._weights.layers[start:stop], self._caches[start:stop]
        for layer, cache in zip(layers, caches, strict=True):
            norms, window = layer.norms, spec.windows[layer.index]
            cos, sin = angles[-1 if window else 0]
            ops.norm(hidden, norms["attention_input"], normed, eps)
            ops.linear(normed, layer.qkv, qkv)
            if spec.head_norms:
                ops.norm(q, norms["query"], q, eps)
                ops.norm(k, norms["key"], k, eps)
            ops.rope_kv(q, k, v, cos, sin, cache, rows)
            ops.attention(
                q, cache, rows, own_attended, spec.attention_scale, self._kv_head_of, window
            )
            gather(attended, self._head_columns)
            add_to_hidden(attended, layer.output, norms.get("attention_output"))

            ops.norm(hidden, norms["mlp_input"], normed, eps)
            ops.linear(normed, layer.gate_up, own_gated, activation=spec.activation)
            gather(gated, self._mlp_columns)
            add_to_hidden(gated, layer.down, norms.get("mlp_output"))

    def _run_head(self, count: int, in_place: bool) -> None:
        head, normed, logits = self._weights.head, self._normed[:count], self._logits[:count]
        assert head is not None
        hidden = (self.hidden if in_place else self._picked)[:count]
        self._ops.norm(hidden, head.norm, normed, self._spec.norm_eps)
        self._ops.linear(normed, head.output, logits[:, self._vocabulary_columns.own])
        self._gather(logits, self._vocabulary_columns)
