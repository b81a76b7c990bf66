import pytest
import torch

from decoder_service.worker.memory.graph_trial import GraphTrial
from shared.device.cpu import CpuDevice
from shared.ops.autotune import PLAIN
from tests.support.families import seeded_checkpoint
from tests.support.ranks import starts


@pytest.mark.ci
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5_text"])
def test_the_trial_gives_pages_to_windows_and_states(monkeypatch, family):
    monkeypatch.setattr(CpuDevice, "captures_graphs", True)
    trial = GraphTrial.of(starts(seeded_checkpoint(family))[0])
    assert trial._config(eager=False).paging().sliding
    form = trial.prepare(CpuDevice())
    plain, padded = (torch.cat(form(name).outputs) for name in (PLAIN, "graphs"))
    assert torch.equal(plain, padded) and len(plain.unique(dim=0)) > 700
