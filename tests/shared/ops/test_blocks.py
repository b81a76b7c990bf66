"""Blocks of rows and chunks of the depth follow the size of L2, and change no bit."""

from pathlib import Path

import pytest
import torch

from shared.ops import backends, load_ops
from shared.ops.library import INSTRUCTION_SETS, Library
from tests.shared.ops.test_linear import layer, linear

LISTED = Path("/sys/devices/system/cpu/cpu0/cache/index2")


@pytest.fixture
def library():
    library = Library.installed()
    yield library
    library.assume_l2()


@pytest.mark.skipif(not (LISTED / "size").exists(), reason="Linux lists no L2 cache here")
def test_the_size_is_the_one_that_the_cpu_reports(library):
    assert (LISTED / "level").read_text() == "2\n"
    listed = int((LISTED / "size").read_text().removesuffix("K\n")) << 10
    assert library.assume_l2(12345) == 12345
    assert library.assume_l2() == min(max(listed, 256 << 10), 2 << 20)


@pytest.mark.parametrize("name", [name for name in backends() if name in INSTRUCTION_SETS])
def test_a_row_has_the_bits_that_it_has_alone_with_any_size(library, name, dtype):
    ops = load_ops(torch.device("cpu"), name)
    x, (matrix, bias) = torch.randn(203, 1301), layer(150, 1301, dtype)
    weight = ops.pack(matrix, bias)
    alone = torch.cat([linear(ops, row, weight, activation="gelu_tanh") for row in x.split(1)])
    for size in 1, 100_000, 256 << 10, 1280 << 10, 2 << 20:
        library.assume_l2(size)
        for threads in 1, 3:
            ops.set_threads(threads)
            assert torch.equal(linear(ops, x, weight, activation="gelu_tanh"), alone), size
    backwards = ops.pack(matrix.flip(1), bias)  # the same terms in another order
    assert not torch.equal(linear(ops, x.flip(1), backwards, activation="gelu_tanh"), alone)
