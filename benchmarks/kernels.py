"""Times the kernels on SmolVLM-256M's shapes, with random weights.

    python benchmarks/kernels.py [--threads N] [--dtype bfloat16] [--rounds 7] [WORD ...]

Words select cases by name. SPLITSERVE_KERNELS selects the backend. Each figure is the best of the
rounds, and the two "torch" cases show what this machine can do. The "delta" and "conv" cases have
the shapes of Qwen3.5-2B.
"""

import argparse
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from encoder_service.tower.attention import PackedAttention
from shared import cores
from shared.model.activations import Activation
from shared.model.paging import PAGE_TOKENS
from shared.ops import AttentionMetadata, Ops, load_ops
from shared.ops.states import StateCache, StateMetadata

LAYERS, HIDDEN, MLP, VOCABULARY = 30, 576, 1536, 49280
HEADS, KV_HEADS, HEAD_DIM = 9, 3, 64
TOWER_TOKENS, TOWER_HEADS = 1024, 12
DELTA_LAYERS, DELTA_HEADS, DELTA_DIM, TAPS = 18, 16, 128, 4


@dataclass(frozen=True)
class Case:
    run: Callable[[], object]
    flops: float = 0
    bytes_read: float = 0


def decoder_linears(ops: Ops, dtype: torch.dtype, rows: int) -> Case:
    """Every linear layer of a step. A prefill takes logits for one row only."""
    qkv = (HEADS + 2 * KV_HEADS) * HEAD_DIM
    source = torch.randn(2 * MLP, MLP).to(dtype)
    weights = []
    for _ in range(LAYERS):
        weights += [
            ops.pack(source[:qkv, :HIDDEN]),
            ops.pack(source[:HIDDEN, :HIDDEN]),
            ops.pack_gated(*source[:, :HIDDEN].chunk(2)),
            ops.pack(source[:HIDDEN]),
        ]
    weights.append(ops.pack(source[:1, :HIDDEN].expand(VOCABULARY, -1)))
    counts = [rows] * (len(weights) - 1) + [rows if rows <= 64 else 1]
    x, out = torch.randn(rows, MLP), torch.empty(rows * MLP + counts[-1] * VOCABULARY)

    def run() -> None:
        for weight, count in zip(weights, counts, strict=True):
            result = out[: count * weight.out_features].view(count, -1)
            activation: Activation | None = "silu" if weight.gated else None
            ops.linear(x[:count, : weight.in_features], weight, result, None, activation)

    sizes = [w.in_features * w.out_features * (1 + w.gated) for w in weights]
    flops = 2 * sum(size * count for size, count in zip(sizes, counts, strict=True))
    return Case(ops.capture(run), flops, sum(sizes) * dtype.itemsize)


def decoder_attention(ops: Ops, dtype: torch.dtype, streams: int, context: int, new: int) -> Case:
    """Every layer's attention, for the last `new` tokens of each stream."""
    pages = -(-context // PAGE_TOKENS)
    caches = [ops.new_kv(streams * pages, KV_HEADS, HEAD_DIM, dtype) for _ in range(LAYERS)]
    contents = torch.randn(caches[0].data.shape)
    for cache in caches:
        cache.data.copy_(contents)
    positions = torch.arange(context - new, context).repeat(streams).int()
    slots = torch.arange(streams).repeat_interleave(new).int()
    rows = AttentionMetadata(
        torch.randperm(streams * pages).int().view(streams, -1), slots, positions, positions
    )
    q, out = torch.randn(2, streams * new, HEADS * HEAD_DIM)
    kv_head_of = (torch.arange(HEADS) * KV_HEADS // HEADS).int()

    def run() -> None:
        for cache in caches:
            ops.attention(q, cache, rows, out, HEAD_DIM**-0.5, kv_head_of)

    flops = LAYERS * 4 * HEADS * HEAD_DIM * int((positions + 1).sum())
    return Case(ops.capture(run), flops, LAYERS * contents.numel() * dtype.itemsize)


def layer_states(streams: int, pieces: int, floats: int) -> list[StateCache]:
    memory = torch.randn(DELTA_LAYERS * streams * pieces * floats)
    offsets = torch.arange(0, len(memory), floats).view(DELTA_LAYERS, streams, pieces)
    return [StateCache(memory, layer, floats) for layer in offsets]


def runs_in_place(streams: int, new: int) -> StateMetadata:
    entries, step = torch.arange(streams).repeat_interleave(new), torch.arange(new).repeat(streams)
    writes = torch.where(step == new - 1, entries, -1)
    return StateMetadata(((step == 0) * new).int(), entries.int(), writes.int())


def decoder_delta(ops: Ops, dtype: torch.dtype, streams: int, new: int) -> Case:
    """Every layer's delta rule, for `new` tokens of each stream."""
    caches, runs = layer_states(streams, DELTA_HEADS, DELTA_DIM**2), runs_in_place(streams, new)
    rows, heads = streams * new, torch.arange(DELTA_HEADS).int()
    qk = torch.randn(rows, 2 * DELTA_HEADS * DELTA_DIM) * DELTA_DIM**-0.5
    values = torch.randn(DELTA_LAYERS, rows, DELTA_HEADS * DELTA_DIM)
    gates, decay = torch.randn(rows, 2 * DELTA_HEADS), torch.randn(2, DELTA_HEADS)

    def run() -> None:
        for v, cache in zip(values, caches, strict=True):
            ops.delta_rule(qk, v, gates, decay, cache, runs, 1.0, heads)

    return Case(ops.capture(run), 7 * values.numel() * DELTA_DIM, caches[0].memory.nbytes)


def decoder_conv(ops: Ops, dtype: torch.dtype, streams: int, new: int) -> Case:
    width = 3 * DELTA_HEADS * DELTA_DIM
    caches, runs = layer_states(streams, TAPS - 1, width), runs_in_place(streams, new)
    x, weight = torch.randn(streams * new, width), torch.randn(TAPS, width)

    def run() -> None:
        for cache in caches:
            ops.causal_conv(x, weight, cache, runs)

    return Case(ops.capture(run), 2 * TAPS * DELTA_LAYERS * x.numel())


def tower_linear(
    ops: Ops, dtype: torch.dtype, depth: int, columns: int, activation: Activation | None = None
) -> Case:
    weight = ops.pack(torch.randn(columns, depth).to(dtype), torch.randn(columns))
    x, out = torch.randn(TOWER_TOKENS, depth), torch.empty(TOWER_TOKENS, columns)
    return Case(lambda: ops.linear(x, weight, out, None, activation), 2 * x.numel() * columns)


def tower_attention(ops: Ops, dtype: torch.dtype) -> Case:
    q, k, v, out = torch.randn(TOWER_TOKENS, 4 * TOWER_HEADS * HEAD_DIM).chunk(4, 1)
    flops = 4 * TOWER_TOKENS * q.numel()
    attend = PackedAttention(TOWER_HEADS, HEAD_DIM, dtype, ops)
    return Case(lambda: attend(q, k, v, out, (TOWER_TOKENS,)), flops)


def torch_product(ops: Ops, dtype: torch.dtype) -> Case:
    a, b, out = torch.randn(3, 1536, 1536)
    return Case(lambda: torch.mm(a, b, out=out), 2 * 1536**3)


def torch_read(ops: Ops, dtype: torch.dtype) -> Case:
    data = torch.ones(1 << 26)
    return Case(data.sum, bytes_read=data.nbytes)


CASES: dict[str, Callable[[Ops, torch.dtype], Case]] = {
    **{f"linears-{n}": functools.partial(decoder_linears, rows=n) for n in (1, 4, 16, 512)},
    "attention-1x1000": functools.partial(decoder_attention, streams=1, context=1000, new=1),
    "attention-1x8000": functools.partial(decoder_attention, streams=1, context=8000, new=1),
    "attention-16x200": functools.partial(decoder_attention, streams=16, context=200, new=1),
    "attention-prefill": functools.partial(decoder_attention, streams=1, context=1024, new=1024),
    **{
        f"{name}-{streams}x{new}": functools.partial(case, streams=streams, new=new)
        for name, case in (("delta", decoder_delta), ("conv", decoder_conv))
        for streams, new in ((1, 1), (16, 1), (1, 512))
    },
    "tower-up": functools.partial(tower_linear, depth=768, columns=3072, activation="gelu_tanh"),
    "tower-down": functools.partial(tower_linear, depth=3072, columns=768),
    "tower-attention": tower_attention,
    "torch-product": torch_product,
    "torch-read": torch_read,
}


def seconds(case: Case) -> float:
    start = time.perf_counter()
    case.run()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--threads", type=int, default=cores.allowed())
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    ops = load_ops(torch.device("cpu"))
    ops.set_threads(args.threads)
    torch.set_num_threads(args.threads)
    print(f"{ops.name}, {args.dtype}, {args.threads} threads")
    print(f"{'':20}{'ms':>9}{'GFLOP/s':>9}{'GB/s':>9}")
    for name, build in CASES.items():
        if any(word in name for word in args.words):
            case = build(ops, getattr(torch, args.dtype))
            best = min(seconds(case) for _ in range(args.rounds))
            rates = (
                f"{n / best / 1e9:9.1f}" if n else " " * 9 for n in (case.flops, case.bytes_read)
            )
            print(f"{name:20}{best * 1e3:9.2f}{''.join(rates)}")


if __name__ == "__main__":
    main()
