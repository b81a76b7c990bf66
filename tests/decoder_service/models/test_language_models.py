"""Each family's language model on real ranks, with made-up rows in the place of an encoder's."""

from contextlib import closing

import pytest
import torch
from msgspec import structs

from decoder_service.models import describe_model
from decoder_service.plan import SamplerSpec
from shared.model.checkpoint import Checkpoint
from shared.region import Geometry, Region
from tests.support.families import FAMILIES, reference_model, seeded_checkpoint
from tests.support.ranks import Job, generate, prompt, ranks, write
from tests.support.recipes import RECIPES

pytestmark = pytest.mark.ci

LENGTH, GENERATED, ROWS_AT, SHIFT = 45, 3, 5, 70_000


def made_up(spec, region):
    """A job, and its rows. Its rotary positions lie far past the context."""
    random, count = torch.Generator().manual_seed(0), min(spec.longest_span or 12, 36)
    scored = SamplerSpec(logprobs=spec.vocab_size, prompt_logprobs=spec.vocab_size)
    tokens = tuple(token % 200 for token in prompt(1, LENGTH))
    job, rows = Job(tokens, GENERATED, scored, item_at=ROWS_AT), None
    if spec.row_width:
        rows = torch.randn(count, spec.row_width, generator=random)
        job.item = write(region, 1, tuple(range(9)), rows)
    if spec.longest_span:
        job.opening["spans"] = ((ROWS_AT, ROWS_AT + count),)
    if spec.rotary_axes:
        axes = torch.randint(SHIFT, (LENGTH * 3,), generator=random)
        job.opening |= {"rotary": tuple(axes.tolist()), "rotary_shift": SHIFT}
    return job, rows


def by_transformers(name, spec, job, rows, answer):
    model, tokens = reference_model(name), torch.tensor([job.tokens + answer.tokens[:-1]])
    embeddings, extra = model.get_input_embeddings()(tokens), {}
    is_row = torch.zeros_like(tokens, dtype=torch.bool)
    if rows is not None:
        is_row[0, ROWS_AT : ROWS_AT + len(rows)] = True
        embeddings[is_row], *features = rows.split(spec.hidden_size, dim=1)
        if features:
            extra = {"visual_pos_masks": is_row, "deepstack_visual_embeds": features}
    if spec.rotary_axes:
        later = (torch.arange(LENGTH, tokens.shape[1]) + SHIFT).expand(3, -1)
        given = torch.tensor(job.opening["rotary"]).view(-1, 3).T
        extra["position_ids"] = torch.cat([given, later], dim=1)[:, None]
    if spec.per_layer:
        extra["per_layer_inputs"] = model.get_decoder().get_per_layer_inputs(tokens, None)
    if spec.longest_span:
        kinds = {"token_type_ids" if name == "gemma3" else "mm_token_type_ids": is_row.long()}
        hidden = model.model(inputs_embeds=embeddings, **kinds)
    else:
        hidden = model.get_decoder()(inputs_embeds=embeddings, **extra)
    logits = model.lm_head(hidden.last_hidden_state)[0] / getattr(model.config, "logits_scaling", 1)
    cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    return (cap * (logits / cap).tanh() if cap else logits).log_softmax(1)


@pytest.mark.parametrize("name", FAMILIES)
def test_it_agrees_with_transformers_and_no_placement_changes_a_bit(name):
    folder = seeded_checkpoint(name)
    spec = describe_model(Checkpoint(folder))
    with closing(Region.create(Geometry(9, 4, 4 * max(spec.row_width, 1)))) as region:
        job, rows = made_up(spec, region)
        with ranks(folder, segment=region.name) as running:
            [answer] = generate(running, [job])
        # With a stage for each layer, features have to travel as far as they can.
        placement = {"pp": spec.layers if spec.deep_layers else RECIPES[name].most_stages, "tp": 2}
        with ranks(seeded_checkpoint(name, resaved=True), segment=region.name, **placement) as many:
            _, spread = generate(many, [Job(job.tokens[:9], 2), job], chunk_size=16)
        if not spec.delta:
            placement = {"pp": min(2, RECIPES[name].most_stages), "pcp": 2}
            with ranks(folder, segment=region.name, **placement) as many:
                assert generate(many, [Job(job.tokens[:9], 2), job])[1] == answer
    assert spread == answer

    scores = answer.prompt_scores + [score for _, score, _, _ in answer.samples]
    ours = torch.tensor([[logprob for _, logprob in sorted(score.top)] for score in scores])
    assert (ours - by_transformers(name, spec, job, rows, answer)).abs().max() < 1e-4
    if spec.deep_layers:
        rows[:, -spec.hidden_size :] = 0
    elif spec.longest_span:
        spec = structs.replace(spec, longest_span=0)
    else:
        job.tokens = job.tokens[::-1]
    assert (ours - by_transformers(name, spec, job, rows, answer)).abs().max() > 0.01
