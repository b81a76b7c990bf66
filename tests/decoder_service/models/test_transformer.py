import json
import shutil

import numpy as np
import pytest
import torch
from msgspec import structs
from safetensors.torch import load_file, save_file

from decoder_service.models import describe_model
from decoder_service.models.shard import Shard, plan_shards
from decoder_service.models.weights import load_weights
from decoder_service.plan import SamplerSpec
from shared.model.checkpoint import Checkpoint
from shared.ops import load_ops
from splitserve.protocol.errors import StartupError
from tests.support.ranks import Job, generate, prompt, ranks
from tests.support.rotary import angles

JOBS = [
    Job(prompt(1, 18), 3, SamplerSpec(digests=True, logprobs=2, prompt_logprobs=1)),
    Job(prompt(2, 3), 5, SamplerSpec(digests=True, temperature=0.8, presence_penalty=-1, seed=5)),
]


@pytest.fixture(scope="module")
def tied_with_biases(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("model") / "variant")
    config = json.loads((folder / "config.json").read_text())
    config["tie_word_embeddings"] = True
    config["text_config"].update(attention_bias=True, mlp_bias=True, hidden_act="gelu_pytorch_tanh")
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(folder / "model.safetensors")
    weights["model.text_model.embed_tokens.weight"] = weights.pop("lm_head.weight")
    random = torch.Generator().manual_seed(0)
    for name, weight in list(weights.items()):
        if "text_model" in name and name.endswith("_proj.weight"):
            weights[name.removesuffix("weight") + "bias"] = torch.randn(
                len(weight), generator=random
            )
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(("model", "tp"), [("tiny", 1), ("tied_with_biases", 2)])
def test_log_probabilities_agree_with_transformers(model, tp, request):
    from transformers import Idefics3ForConditionalGeneration

    folder, tokens = request.getfixturevalue(model), prompt(3, 35)
    with ranks(folder, tp=tp) as running:
        [answer] = generate(
            running, [Job(tokens, 5, SamplerSpec(logprobs=450, prompt_logprobs=450))]
        )
    scores = answer.prompt_scores + [score for _, score, _, _ in answer.samples]
    ours = torch.tensor([[logprob for _, logprob in sorted(score.top)] for score in scores])

    reference = Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        theirs = reference(torch.tensor([tokens + answer.tokens[:-1]])).logits[0].log_softmax(1)
    assert (ours - theirs).abs().max() < 1e-4
    assert answer.tokens == tuple(theirs[-5:].argmax(1).tolist())
    assert (ours[1:] - theirs[:-1]).abs().max() > 1


@pytest.fixture(scope="module")
def alone(tiny):
    """Each job by itself on one rank, by dtype."""
    answers = {}
    for dtype in ("float32", "bfloat16"):
        with ranks(tiny, dtype=dtype, async_scheduling=False) as running:
            answers[dtype] = [generate(running, [job])[0] for job in JOBS]
    assert answers["float32"] != answers["bfloat16"]  # the comparison sees small differences
    return answers


@pytest.mark.parametrize(
    ("pp", "tp", "dtype"),
    [
        (1, 1, "float32"),
        (2, 1, "bfloat16"),
        (3, 1, "float32"),
        (1, 2, "bfloat16"),
        (1, 3, "float32"),
        (1, 4, "float32"),
        (2, 2, "float32"),
    ],
)
def test_ranks_neighbours_and_chunks_change_no_bit(tiny, alone, pp, tp, dtype):
    with ranks(tiny, pp=pp, tp=tp, dtype=dtype) as running:
        assert generate(running, JOBS, chunk_size=7) == alone[dtype]


def test_scoring_an_answer_as_a_prompt_gives_the_bits_that_generation_reported(tiny):
    tokens, options = prompt(4, 60), SamplerSpec(temperature=0.7, presence_penalty=1, logprobs=3)
    with ranks(tiny) as running:
        [answer] = generate(running, [Job(tokens, 10, options)])
        scoring = Job(tokens + answer.tokens, 1, SamplerSpec(prompt_logprobs=3))
        _, scored = generate(running, [Job(prompt(5, 3), 1), scoring], chunk_size=100)
    reported = [score for _, score, _, _ in answer.samples]
    assert scored.prompt_scores[59:] == reported
    assert scored.prompt_scores[58:-1] != reported


def test_a_rank_loads_only_its_own_layers_and_columns(tiny, monkeypatch):
    checkpoint = Checkpoint(tiny)
    spec, read, names = describe_model(checkpoint), checkpoint.tensor, []
    monkeypatch.setattr(checkpoint, "tensor", lambda name: names.append(name) or read(name))
    ops = load_ops(torch.device("cpu"))
    weights = load_weights(checkpoint.tensor, spec, Shard(1, 4, 1, 4), torch.float32, ops)
    assert all(".layers.1." in name for name in names)
    [layer] = weights.layers
    attention, mlp = layer._sublayers
    assert attention._qkv.out_features == (2 + 1 + 1) * 16  # heads 3 and 4 share a KV head
    assert (attention._output.out_features, mlp._gate_up.out_features) == (144 // 4, 256 // 4)


def test_nine_heads_split_unevenly_and_each_rank_has_the_kv_heads_it_reads(tiny):
    spec = describe_model(Checkpoint(tiny))
    shards = plan_shards(spec, 1, 4)
    assert [list(shard.heads(spec)) for shard in shards] == [[0, 1, 2], [3, 4], [5, 6], [7, 8]]
    assert [list(shard.kv_heads(spec)) for shard in shards] == [[0], [1], [1, 2], [2]]


@pytest.mark.parametrize(("pp", "tp", "message"), [(5, 1, "--pp.*1 to 4"), (1, 10, "--tp.*1 to 9")])
def test_more_ranks_than_layers_or_heads_are_refused(tiny, pp, tp, message):
    with pytest.raises(StartupError, match=message):
        plan_shards(describe_model(Checkpoint(tiny)), pp, tp)


def test_a_positions_angles_do_not_depend_on_its_neighbours(tiny):
    spec = structs.replace(describe_model(Checkpoint(tiny)), head_dim=22)
    positions = np.random.default_rng(0).integers(2 ** (np.arange(2000) % 23), dtype=np.int32)
    together = angles(spec, positions[:, None])
    assert np.array_equal(
        together, np.concatenate([angles(spec, one) for one in positions[:, None, None]])
    )
    assert not np.array_equal(together, angles(spec, positions[:, None] + 1))
