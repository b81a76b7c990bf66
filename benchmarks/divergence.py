"""What `--quantization int8` costs in accuracy: its mean KL divergence from float32.

    python -m benchmarks.divergence
    python -m benchmarks.divergence --save-ids ids.npy
    python -m benchmarks.divergence --peer Q8_0.npy

The reference is transformers in float32, over the whole vocabulary after each token of one text.
A peer's file holds its logits or log-probabilities [tokens, vocabulary] after each of the saved
ids. With one, this fails unless int8 is within 1.5 times of it.
"""

import itertools
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import torch
import typer
from msgspec import structs
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from decoder_service.models.cache.storage import Caches
from decoder_service.models.weights import load_weights
from decoder_service.plan import Chunk, NewSequence, SamplerSpec
from decoder_service.worker.memory.profile_run import AbsentPeers, with_pages
from decoder_service.worker.runner import ModelRunner
from decoder_service.worker.sampling.registry import OptionRegistry
from shared.device import open_device, resolve
from shared.model.checkpoint import Checkpoint
from shared.ops import load_ops
from tests.support.ranks import starts

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOPICS = "objects", "execmodel"  # the Python manual's plainest prose, which comes with Python
MOST_TIMES_THE_PEER = 1.5
STEP_ROWS = 64


class Divergence(NamedTuple):
    mean: float  # in nats
    standard_error: float
    same_top: float  # the share of positions with the reference's most likely token

    def __str__(self) -> str:
        return (
            f"KL {self.mean:.5f} ± {self.standard_error:.5f}, "
            f"the same top token at {self.same_top:.1%}"
        )


def divergence(reference: Tensor, logits: Tensor) -> Divergence:
    each = []
    for parts in zip(reference.split(STEP_ROWS), logits.split(STEP_ROWS), strict=True):
        p, q = (part.double().log_softmax(1) for part in parts)
        each.append((p.exp() * (p - q)).sum(1))
    kl, same = torch.cat(each), reference.argmax(1) == logits.argmax(1)
    return Divergence(
        float(kl.mean()), float(kl.std()) / len(kl) ** 0.5, float(same.float().mean())
    )


def peer_divergence(reference: Tensor, file: Path) -> Divergence:
    """Logits of another text, or that are a row off, would make any divergence of ours pass."""
    logits = torch.from_numpy(np.load(file))
    if logits.shape != reference.shape:
        shapes = f"it has the shape {list(logits.shape)}, not {list(reference.shape)}."
        raise typer.BadParameter(shapes, param_hint="--peer")
    theirs = divergence(reference, logits)
    if theirs.same_top < 0.5 or not math.isfinite(theirs.mean):
        raise typer.BadParameter(f"it is no match for the ids: {theirs}.", param_hint="--peer")
    return theirs


def manual() -> str:
    """With each paragraph on one line."""
    paragraphs = "\n".join(topics[name] for name in TOPICS).split("\n\n")
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)


def our_logits(
    checkpoint: Checkpoint, ids: list[int], dtype: str, quantization: str | None
) -> Tensor:
    """From a rank's own model. Through the API, each of these numbers would be a message."""
    [config] = starts(checkpoint.folder, dtype=dtype, max_num_seqs=1)
    config = structs.replace(config, max_model_len=len(ids))
    device, paging = open_device(resolve("auto")), config.paging()
    ops, kind = load_ops(device.place), getattr(torch, dtype)
    weights = load_weights(checkpoint.reader(), config.spec, config.shard, kind, ops, quantization)
    caches = Caches(config.cache_layout(), ops, paging.pages_to_keep(len(ids)), kind)
    runner = ModelRunner(config, device, ops, OptionRegistry(None), weights, caches, AbsentPeers())
    runner.open_slots([NewSequence(0, tuple(ids), len(ids), SamplerSpec())])
    logits, fresh = torch.empty(len(ids), config.spec.vocab_size), itertools.count()
    for start in range(0, len(ids), STEP_ROWS):
        chunk = Chunk(0, start, min(STEP_ROWS, len(ids) - start), False)
        count, padded = runner.place((with_pages(chunk, paging, start, fresh),))
        runner.model.embed(padded, deep=False)
        runner.model.forward(padded, deep=False)
        logits[start : start + count] = runner.model.logits(torch.arange(count, device=ops.device))
    runner.close()
    return logits


def main(
    model: str = MODEL,
    tokens: int = 2000,
    text: Path | None = None,
    dtype: str = "auto",
    save_ids: Path | None = None,
    peer: Path | None = None,
) -> None:
    checkpoint = Checkpoint.resolve(model)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder)
    ids = tokenizer(text.read_text() if text else manual()).input_ids[:tokens]
    if len(ids) < tokens:
        raise typer.BadParameter(f"the text has only {len(ids)}.", param_hint="--tokens")
    if save_ids:
        np.save(save_ids, ids)
        return

    with torch.inference_mode():
        floats = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype="float32")
        reference = floats(torch.tensor([ids]), use_cache=False).logits[0]
        del floats
    dtype = checkpoint.dtype(dtype)
    print(f"{dtype}: {divergence(reference, our_logits(checkpoint, ids, dtype, None))}")
    ours = divergence(reference, our_logits(checkpoint, ids, dtype, "int8"))
    print(f"int8, with {dtype}: {ours}")
    if peer:
        theirs = peer_divergence(reference, peer)
        print(
            f"{peer.stem}: {theirs}\nint8 has {ours.mean / theirs.mean:.2f} times its divergence."
        )
        if not ours.mean <= MOST_TIMES_THE_PEER * theirs.mean:
            raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
