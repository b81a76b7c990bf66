"""What a rank computes with while it is awake: its inputs, its stage and its sampler."""

from bisect import bisect_left
from collections.abc import Iterable

from decoder_service.models.cache.storage import Caches
from decoder_service.models.program import Peers
from decoder_service.models.transformer import Transformer
from decoder_service.models.weights import Weights
from decoder_service.plan import Chunk, NewSequence
from decoder_service.worker.division import Division, divide
from decoder_service.worker.inputs import InputBatch
from decoder_service.worker.messages import RankConfig
from decoder_service.worker.sampling.registry import OptionRegistry
from decoder_service.worker.sampling.sampler import Sampler
from decoder_service.worker.sampling.state import SamplerSlots
from shared.device import Device
from shared.ops import Ops

# A larger step keeps a GPU busy for longer than Python takes to launch it.
GRAPH_SIZES = 1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512
_LEAST_LOGIT_ROWS = 64  # so that a prompt is not scored in many small passes
# For fewer prompt rows, a gather in each layer costs more than it saves. The GPU's is an estimate.
_LEAST_DIVIDED_ROWS = {"cpu": 16, "cuda": 128}


class ModelRunner:
    def __init__(
        self,
        config: RankConfig,
        device: Device,
        ops: Ops,
        options: OptionRegistry,
        weights: Weights,
        caches: Caches,
        peers: Peers,
    ) -> None:
        spec, shard, slots = config.spec, config.shard, config.settings.max_num_seqs
        self._device, self._shard = device, shard
        self.inputs = inputs = InputBatch(config, device)
        self.most_drafts = 0 if caches.layout.state else config.settings.speculate
        # Enough for every row that can draw in one step, which so reads the head once.
        drawn_rows = slots + self.most_drafts
        logit_rows = min(max(drawn_rows, _LEAST_LOGIT_ROWS), inputs.max_rows) * shard.last
        self.model = Transformer(
            spec, shard, weights, caches, inputs.tensors, logit_rows, ops, peers
        )
        self.sampler = None
        if shard.last:
            states = SamplerSlots(device, slots, spec.vocab_size, options)
            tokens = inputs.tensors.tokens
            # A clock decides how many drafts a grammar has time for, so only one rank may judge.
            judged = self.most_drafts if shard.index == shard.ranks - 1 else 0
            self.sampler = Sampler(ops.sampler, device, states, tokens, logit_rows, judged)
        # The settings alone decide this, since a stage's ranks must gather the same rows.
        self._sizes = []
        if device.captures_graphs and not config.settings.enforce_eager:
            self._sizes = sorted({min(size, inputs.max_rows) for size in GRAPH_SIZES})

    def close(self) -> None:
        self.model.close()

    def capture_graphs(self) -> None:
        """Before the first step: every row is still padding, so the warm-up runs write nothing."""
        self.model.capture_graphs(self._sizes, self._device.capture_graph)

    def open_slots(self, opens: Iterable[NewSequence]) -> None:
        for new in opens:
            sequence = self.inputs.open(new)
            if self.sampler is not None:
                self.sampler.slots.open(new, sequence)

    def close_slots(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self.inputs.close(slot)
            if self.sampler is not None:
                del self.sampler.slots.states[slot]

    def accept_drafts(self, chunks: tuple[Chunk, ...]) -> None:
        """Bring these chunks' slots up to the drafts that their last steps accepted."""
        if (gained := self.inputs.accept_drafts(chunks)) and self.sampler is not None:
            self.sampler.add_accepted(gained)

    def divide(self, chunks: tuple[Chunk, ...]) -> Division | None:
        least_rows = _LEAST_DIVIDED_ROWS[self._device.place.type]
        return divide(chunks, self._shard.context_ranks, least_rows)

    def place(self, chunks: tuple[Chunk, ...], division: Division | None = None) -> tuple[int, int]:
        """Upload a step's inputs. Returns this rank's number of rows, and that with padding."""
        own = division.chunks_of(self._shard.context_rank) if division else chunks
        count = sum(chunk.count for chunk in own)
        index = bisect_left(self._sizes, count)
        padded = self._sizes[index] if index < len(self._sizes) else count
        self.inputs.place(chunks, padded, division)
        return count, padded
