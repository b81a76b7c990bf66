"""Teaches SmolVLM to count dots, by policy gradient. It runs on a CPU, in a few minutes.

splitserve samples the answers, plain torch takes the step, and the new weights go back to the
running services.
"""

import random
import tempfile
from collections import Counter

import torch
from msgspec.structs import replace
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor, logging

from splitserve import LLM, Message, Reply, Request, Sampling, SplitserveError, load_media

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "How many dots are there?"
COUNTS, ROLLOUTS, STEPS = (7, 8, 9, 10, 11), 16, 5


def draw(count: int) -> Image.Image:
    picture = Image.new("RGB", (512, 512), "white")
    for cell in random.Random(count).sample(range(16), count):
        centre = 64 + 128 * (cell % 4), 64 + 128 * (cell // 4)
        ImageDraw.Draw(picture).circle(centre, 40, "navy")
    return picture


def rollout(picture: Image.Image, seed: int) -> Request:
    turn = Message("user", (load_media(picture, detail="low"), QUESTION))
    sampling = Sampling(n=ROLLOUTS, max_tokens=4, temperature=1, seed=seed, logprobs=0)
    return Request(messages=(turn,), sampling=sampling)


def answers(requests: list[Request]) -> list[list[Reply]]:
    groups = []
    for outcome in llm.generate_all(requests, progress=False):
        if isinstance(outcome, SplitserveError):
            raise outcome
        groups.append(outcome)
    return groups


def largest_gap(requests: list[Request], groups: list[list[Reply]]) -> float:
    """Between the log-probabilities that were sampled and those of scoring the same tokens."""
    scorings = [
        replace(request, sampling=Sampling(), score_token_ids=tuple(r.token_ids for r in group))
        for request, group in zip(requests, groups, strict=True)
    ]
    sampled, scored = (
        torch.tensor([token.logprob for group in each for r in group for token in r.logprobs])
        for each in (groups, answers(scorings))
    )
    return (sampled - scored).abs().max().item()


@torch.no_grad()
def embed(picture: Image.Image) -> torch.Tensor:
    """The prompt as the first layer sees it. Only the layers learn, so it never changes."""
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = processor(text=text, images=[picture], do_image_splitting=False, return_tensors="pt")
    return model.model(**inputs, output_hidden_states=True).hidden_states[0][0]


def logprob(prompt: torch.Tensor, answer: tuple[int, ...]) -> torch.Tensor:
    tokens = torch.tensor(answer)
    rows = torch.cat([prompt, model.get_input_embeddings()(tokens[:-1])])
    hidden = model.model.text_model(inputs_embeds=rows[None]).last_hidden_state[0, -len(tokens) :]
    return -torch.nn.functional.cross_entropy(model.lm_head(hidden), tokens, reduction="sum")


logging.disable_progress_bar()
processor = AutoProcessor.from_pretrained(MODEL)
model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
model.requires_grad_(False)
optimizer = torch.optim.Adam(model.model.text_model.layers.requires_grad_().parameters(), lr=5e-6)
pictures = [draw(count) for count in COUNTS]
prompts = [embed(picture) for picture in pictures]

# In bfloat16, steps this small would be rounded away.
with tempfile.TemporaryDirectory() as folder, LLM(MODEL, dtype="float32") as llm:
    for step in range(STEPS + 1):
        requests = [rollout(picture, seed=step) for picture in pictures]
        groups = answers(requests)
        rewards = torch.tensor(
            [
                [float(reply.text.strip(" .") == str(count)) for reply in group]
                for count, group in zip(COUNTS, groups, strict=True)
            ]
        )
        gap = largest_gap(requests, groups)
        print(f"step {step}: reward {rewards.mean():.2f}, largest gap {gap:g}", flush=True)
        if step == STEPS:
            break

        advantages = rewards - rewards.mean(1, keepdim=True)  # over the answers to one picture
        for prompt, group, row in zip(prompts, groups, advantages.tolist(), strict=True):
            weights: Counter[tuple[int, ...]] = Counter()  # equal answers need one pass
            for reply, advantage in zip(group, row, strict=True):
                weights[reply.token_ids] += advantage
            for answer, weight in weights.items():
                if weight:
                    (-weight / rewards.numel() * logprob(prompt, answer)).backward()
        optimizer.step()
        optimizer.zero_grad()
        model.save_pretrained(folder)
        llm.update_weights(folder)
