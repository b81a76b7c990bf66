"""Pieces that pass through a tower together: their bits, and the memory that they take."""

import dataclasses
import os
import subprocess
import sys

import pytest
import torch

from encoder_service.tower.attention import PackedAttention
from encoder_service.tower.modules import Buffers
from tests.shared.ops.conftest import tuned_interpreter  # noqa: F401
from tests.support.adapters import items_of, load_encoder, seeded_encoder
from tests.support.devices import INTERPRETED, device_under_test
from tests.support.families import FAMILIES, seeded_checkpoint
from tests.support.media_cases import CASES, Case, File, processor_of

every_family = pytest.mark.parametrize("family", [name for name in FAMILIES if FAMILIES[name]])


def pieces_of(adapter, family):
    """Of several items, and of unlike sizes and kinds where the family has such."""
    if INTERPRETED:  # which is slow. The second has two windows.
        sizes = (84, 56), (112, 28)
        cases = [Case(tuple(File("image", seed, (size,)) for seed, size in enumerate(sizes)))]
    else:
        names = "two images", "brief video", "audio", "two clips"
        cases = [case for name, case in CASES[processor_of(family)].items() if name in names]
    return [piece for case in cases for item in items_of(case) for piece in adapter.prepare(item)]


@every_family
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.ci), pytest.param("gpu", marks=pytest.mark.gpu)],
)
def test_pieces_have_the_bits_that_they_have_alone(family, dtype, device, monkeypatch):
    device = device_under_test() if device == "gpu" else device
    model = load_encoder(seeded_checkpoint(family), dtype, device)
    assert model.ops.name == "triton" or not INTERPRETED
    adapter, pieces = model.adapter, pieces_of(model.adapter, family)
    alone = [adapter.compute(piece).clone() for piece in pieces]
    assert torch.equal(adapter.compute(*pieces), torch.cat(alone))

    attend = PackedAttention.__call__  # the control: pieces that see each other
    monkeypatch.setattr(PackedAttention, "__call__", lambda *a: attend(*a[:-1], (sum(a[-1]),)))
    assert not torch.equal(adapter.compute(*pieces), torch.cat(alone))


@pytest.mark.ci
def test_so_do_they_in_tritons_interpreter():
    """In a process of its own: Triton chooses between interpreter and compiler on import."""
    test = f"{__file__}::test_pieces_have_the_bits_that_they_have_alone[cpu-float32-qwen2_5_vl]"
    settings = {
        "TRITON_INTERPRET": "1",
        "SPLITSERVE_KERNELS": "triton",
        "OPENBLAS_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "pytest", "-m", "ci", test]
    run = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr[-2000:]


@every_family
@pytest.mark.ci
def test_no_batch_needs_a_larger_buffer_than_the_largest(family, monkeypatch):
    def buffer_bytes(batch):
        sizes = {}

        def recorded(self, name, *arguments, **options):
            buffer = get(self, name, *arguments, **options)
            sizes[self, name] = max(sizes.get((self, name), 0), buffer.nbytes)
            return buffer

        monkeypatch.setattr(Buffers, "get", recorded)
        adapter.compute(*batch)
        return sizes

    def covers(measured, needed):
        return all(size <= measured[name] for name, size in needed.items())

    get, adapter = Buffers.get, seeded_encoder(family).adapter
    model = dataclasses.replace(seeded_encoder(family), batch_rows=adapter.piece_rows * 5 // 2)
    piece = pieces_of(adapter, family)[0]
    full = buffer_bytes([piece] * (model.batch_rows // len(adapter.compute(piece))))
    assert covers(buffer_bytes(model.largest_batch()), full)
    assert not covers(buffer_bytes([adapter.largest_piece()]), full)
