"""Has the device prove that padded steps in graphs give the bits of steps launched one by one."""

import itertools
from collections.abc import Callable

import torch
from msgspec import structs
from torch import Tensor

from decoder_service.models.cache.storage import Caches
from decoder_service.models.layer import weight_shapes
from decoder_service.models.shard import Shard
from decoder_service.models.spec import ModelSpec, PerLayerSpec
from decoder_service.models.weights import load_weights
from decoder_service.plan import Chunk, NewSequence, SamplerSpec
from decoder_service.worker.memory.profile_run import AbsentPeers, with_pages
from decoder_service.worker.messages import RankConfig, RankSettings
from decoder_service.worker.runner import ModelRunner
from decoder_service.worker.sampling.registry import OptionRegistry
from shared.device import Device
from shared.model.paging import Paging
from shared.ops import load_ops
from shared.ops.autotune import PLAIN, Form, Trial
from splitserve.settings import DecoderSettings

_VOCABULARY, _CONTEXT = 64, 640  # which crosses a split of attention, and a saved state
# Each step's rows for each of three sequences. Sizes come twice, so a graph replays on new inputs.
_STEPS = (490, 3, 2), (100, 20, 1), (30, 70, 1), (1, 1, 1), (1, 1, 1), (0, 1, 0), (1, 0, 0)


class GraphTrial(Trial, frozen=True):
    """One seeded layer of each of the model's kinds, in its real shapes."""

    spec: ModelSpec
    dtype: str
    quantization: str | None

    subject = "steps"
    candidates = ("graphs",)
    must_be_faster = False  # one large layer on plain tiles hides the host's time, which they save

    @classmethod
    def of(cls, config: RankConfig) -> "GraphTrial":
        spec = config.spec
        by_layer = spec.mixers, spec.feed_forwards, spec.windows, spec.layer_shapes
        kinds = dict.fromkeys(itertools.zip_longest(*by_layer))
        mixers, feed_forwards, windows, shapes = zip(*kinds, strict=True)
        small = structs.replace(
            spec,
            vocab_size=_VOCABULARY,
            layers=len(kinds),
            mixers=mixers,
            feed_forwards=feed_forwards,
            windows=windows,
            layer_shapes=tuple(  # the first layer with each window has keys and values to share
                shape
                if shape.kv_layer is None
                else structs.replace(shape, kv_layer=windows.index(w))
                for shape, w in zip(shapes, windows, strict=True)
                if shape
            ),
            per_layer=spec.per_layer and PerLayerSpec(spec.per_layer.width, _VOCABULARY, None, 0),
        )
        return cls(small, config.dtype, config.settings.quantization)

    def prepare(self, device: Device) -> Callable[[str], Form]:
        torch.manual_seed(0)
        spec, ops, shapes = self.spec, load_ops(device.place), weight_shapes(self.spec)

        def seeded(name: str) -> Tensor:
            return torch.randn(shapes[name], device=device.place).mul_(shapes[name][-1] ** -0.5)

        dtype = getattr(torch, self.dtype)
        weights = load_weights(seeded, spec, Shard(), dtype, ops, self.quantization)
        prompts = torch.randint(_VOCABULARY, (len(_STEPS[0]), _CONTEXT)).tolist()
        options = OptionRegistry(None)

        def form(name: str) -> Form:
            config = self._config(eager=name == PLAIN)
            paging = config.paging()
            pages = len(prompts) * paging.pages_to_keep(_CONTEXT)
            caches = Caches(config.cache_layout(), ops, pages, weights.dtype)
            runner = ModelRunner(config, device, ops, options, weights, caches, AbsentPeers())
            runner.capture_graphs()
            runner.open_slots(
                NewSequence(slot, tuple(prompt), _CONTEXT, SamplerSpec())
                for slot, prompt in enumerate(prompts)
            )
            outputs = [_run(runner, chunks) for chunks in _plans(paging)]
            return Form(outputs, lambda: runner.model.forward(1, deep=False))

        return form

    def _config(self, eager: bool) -> RankConfig:
        settings = DecoderSettings(enforce_eager=eager, max_num_seqs=len(_STEPS[0]))
        return RankConfig(
            settings=RankSettings.of(settings),
            spec=self.spec,
            shard=Shard(),
            folder="",
            dtype=self.dtype,
            max_model_len=_CONTEXT,
            eos_tokens=(),
            segment=None,
            depth=1,
        )


def _plans(paging: Paging) -> list[tuple[Chunk, ...]]:
    plans, done, fresh = [], [0] * len(_STEPS[0]), itertools.count()
    for counts in _STEPS:
        chunks = []
        for slot, count in enumerate(counts):
            chunk = Chunk(slot, done[slot], count, False)
            chunks.append(with_pages(chunk, paging, done[slot], fresh))
            done[slot] += count
        plans.append(tuple(chunk for chunk in chunks if chunk.count))
    return plans


def _run(runner: ModelRunner, chunks: tuple[Chunk, ...]) -> Tensor:
    count, padded = runner.place(chunks)
    runner.model.embed(padded, deep=False)
    runner.model.forward(padded, deep=False)
    return runner.model.hidden[:count].clone()
