import numpy as np
import pytest
import torch
import typer

from benchmarks.divergence import peer_divergence


def test_a_peer_counts_only_with_whole_logits_of_the_same_positions(tmp_path):
    reference = 5 * torch.randn(100, 50, generator=torch.Generator().manual_seed(0))

    def of(logits):
        np.save(tmp_path / "peer.npy", logits.numpy())
        return peer_divergence(reference, tmp_path / "peer.npy")

    assert 0 < of(reference.bfloat16().float()).mean < 0.001
    for wrong in reference[1:], reference.roll(1, 0), reference.where(reference > 0, -torch.inf):
        with pytest.raises(typer.BadParameter):
            of(wrong)
