"""torch computes nothing for a model whose result could follow the CPU, the threads or a batch."""

import asyncio
import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from encoder_service.tower.modules import LEAVES
from shared.ops import load_ops
from tests.support.adapters import items_of, load_encoder, rows
from tests.support.engines import answer
from tests.support.families import FAMILIES, seeded_checkpoint
from tests.support.family_engines import both_services, request_of
from tests.support.media_cases import CASES

MOVES = """cat stack clone copy _to_copy to type_as contiguous repeat index index_select embedding
    pad constant_pad_nd detach _local_scalar_dense item dropout empty new_empty zeros new_zeros ones
    new_ones ones_like new_full zero fill"""
ONE_RIGHT_RESULT = "add sub rsub mul div reciprocal abs floor round amax clamp nan_to_num bucketize"
# Idefics3's embeddings take a range of fractions, for which torch has one form on all of x86-64.
EXACT = {*MOVES.split(), *ONE_RIGHT_RESULT.split(), "arange"}


class Inexact(TorchDispatchMode):
    """Collects the names of all other operations on floats."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
        options = options or {}
        result = operation(*arguments, **options)
        tensors = [x for x in tree_leaves((arguments, result)) if isinstance(x, torch.Tensor)]
        if not operation.is_view and any(x.is_floating_point() and not x.is_meta for x in tensors):
            name = operation.overloadpacket.__name__.rstrip("_")
            fused = options.get("alpha", 1) != 1  # only on a CPU with the instruction
            if fused or name not in EXACT:
                self.found.add(name)
        return result


@pytest.fixture(autouse=True)
def checked_kernels():
    """A process's first load may compare them with torch, which no answer depends on."""
    load_ops(torch.device("cpu"))


def inexact_operations(family):
    """From loading the weights to the rows of each kind of file."""
    folder = seeded_checkpoint(family)
    items = {item.kind: item for case in CASES[family].values() for item in items_of(case)}
    with Inexact(set()) as mode:
        adapter = load_encoder(folder).adapter
        for item in items.values():
            adapter.describe(item)
            rows(adapter, item)
    return mode.found


@pytest.mark.ci
@pytest.mark.parametrize("family", [name for name in FAMILIES if FAMILIES[name]])
def test_a_tower_leaves_torch_only_exact_operations(family):
    assert inexact_operations(family) == set()


@pytest.mark.long
@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_so_do_both_services(family, quantization, monkeypatch):
    found, run = set(), threading.Thread.run
    request = request_of(next(iter(CASES[family].values())), max_tokens=3, logprobs=2)
    seeded_checkpoint(family)

    def watched(thread):
        with Inexact(found):
            torch.zeros(1).tanh()  # the control
            run(thread)

    async def ask():
        async with both_services(family, quantization=quantization) as engine:
            await answer(engine, request)

    monkeypatch.setattr(threading.Thread, "run", watched)
    with Inexact(found):
        asyncio.run(ask())
    assert found == {"tanh"}


@pytest.mark.ci
def test_a_module_that_no_kernel_stands_in_for_is_found(monkeypatch):
    monkeypatch.delitem(LEAVES, "GELUActivation")
    assert inexact_operations("llava") == {"gelu"}


def test_no_family_takes_both_audio_and_video():
    """Audio switches FFmpeg's instructions, which its scaler must not see. See `media/audio.py`."""
    assert not [name for name, kinds in FAMILIES.items() if {"audio", "video"} <= set(kinds)]
