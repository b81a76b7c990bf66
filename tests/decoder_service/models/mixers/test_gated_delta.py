"""What is particular to the delta rule's layers. Their families' tests compare the answers."""

import pytest
import torch

from decoder_service.models import describe_model
from decoder_service.models.description import check_config
from decoder_service.models.shard import Shard, plan_shards
from decoder_service.models.weights import load_weights
from decoder_service.plan import SamplerSpec
from shared.device.cpu import CpuDevice
from shared.model.checkpoint import Checkpoint
from shared.ops import load_ops
from splitserve.protocol.errors import StartupError
from tests.support.families import seeded_checkpoint
from tests.support.late_gpu import trust_graphs
from tests.support.ranks import Job, generate, prompt, ranks


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"linear_num_key_heads": 5}, "linear_num_key_heads to 5"),
        ({"linear_num_key_heads": 0}, "malformed"),
        ({"linear_conv_kernel_dim": 9}, "malformed.*taps"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type to 'sigmoid'"),
        ({"hidden_act": "gelu"}, "hidden_act to 'gelu'"),
        ({"attn_output_gate": False}, "attn_output_gate to False"),
        ({"partial_rotary_factor": 0.1}, "partial_rotary_factor to 0.1"),
        ({"layer_types": ["linear_attention", "mamba"] * 16}, "layer_types to 'mamba'"),
        ({"layer_types": ["linear_attention"]}, "malformed.*layer_types"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(options, message):
    check_config({"model_type": "qwen3_5_text"})
    with pytest.raises(StartupError, match=message):
        check_config({"model_type": "qwen3_5_text", **options})


@pytest.mark.ci
def test_each_tensor_rank_needs_a_value_head():
    spec = describe_model(Checkpoint(seeded_checkpoint("qwen3_5_text")))
    assert len(plan_shards(spec, 1, 3)) == 3
    with pytest.raises(StartupError, match="--tp is 4, but the model has 3 value heads"):
        plan_shards(spec, 1, 4)


@pytest.mark.ci
def test_context_ranks_are_refused():
    spec = describe_model(Checkpoint(seeded_checkpoint("qwen3_5_text")))
    with pytest.raises(StartupError, match="--pcp is 2, but qwen3_5_text has recurrent layers"):
        plan_shards(spec, 1, 1, context_ranks=2)


@pytest.mark.ci
def test_in_bfloat16_the_rates_of_decay_stay_as_they_were_stored():
    checkpoint = Checkpoint(seeded_checkpoint("qwen3_5"))
    spec, ops = describe_model(checkpoint), load_ops(torch.device("cpu"))
    stored = checkpoint.tensor(f"{spec.weight_prefix}layers.0.linear_attn.dt_bias")
    [layer, *_] = load_weights(checkpoint.tensor, spec, Shard(), torch.bfloat16, ops).layers
    assert not torch.isin(stored, stored.bfloat16().float()).any()
    assert any(torch.isin(stored, held.float()).all() for held in layer.tensors())


@pytest.mark.ci
def test_the_rows_that_pad_a_graphs_step_touch_no_state(monkeypatch):
    """Sequences end one by one, so rows that were a run's become padding."""
    jobs = [Job(prompt(n, 3 + 4 * n), 2 + n, SamplerSpec(digests=True)) for n in range(3)]
    trust_graphs(monkeypatch)

    def answers(padded):
        monkeypatch.setattr(CpuDevice, "captures_graphs", padded)
        with ranks(seeded_checkpoint("qwen3_5_moe_text"), max_num_batched_tokens=16) as running:
            return generate(running, jobs, chunk_size=5)

    padded, plain = answers(True), answers(False)
    assert padded == plain and padded[0] != plain[1]
