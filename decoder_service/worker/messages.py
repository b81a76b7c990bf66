"""What the engine and a rank say to each other, whichever executor carries it."""

from typing import Literal, Self

from msgspec import Struct, convert

from decoder_service.models.cache.layout import CacheLayout, lay_out
from decoder_service.models.layer import cache_shapes
from decoder_service.models.served import ELEMENT_BYTES
from decoder_service.models.shard import Shard, plan_shards
from decoder_service.models.spec import ModelSpec
from decoder_service.plan import Plan, StepResult, TokenOptions
from shared.model.paging import Paging
from splitserve.protocol.records import ProfileKind, Trace, WorkerStatus
from splitserve.settings import DecoderSettings

# A rank in a process of its own makes one call, a stream of msgpack in both directions.
SERVICE, METHOD = "splitserve.internal.Pipeline", "Attach"
RANK_HEADER = "rank"
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # the scheduler's limits bound a plan
    ("grpc.enable_http_proxy", 0),
    ("grpc.http2.bdp_probe", 0),  # its pings would wake both sides once more in each step
)


class RankSettings(Struct, frozen=True, kw_only=True):
    """The decoder's flags that concern a rank, under the same names. No key is among them."""

    quantization: str | None
    device: str
    enforce_eager: bool
    executor: str
    step_timeout: float
    max_model_len: int | None  # None: the context may be lowered to what fits
    max_num_batched_tokens: int
    max_num_seqs: int
    speculate: int
    memory_fraction: float | None
    kv_cache_tokens: int | None
    kv_cache_size: int | None
    log_level: str
    log_format: str

    @classmethod
    def of(cls, settings: DecoderSettings) -> Self:
        return convert(settings, cls, from_attributes=True)


class HostConfig(Struct, frozen=True):
    """A rank's host, where there are several."""

    first_rank: int
    ranks: int
    shared_gpu: bool  # on any host, some ranks share a GPU
    address: str  # at which other hosts' ranks reach it
    store: tuple[str, int]  # the address and the port at which all ranks meet


class RankConfig(Struct, frozen=True, kw_only=True, tag=True):
    """The first command: all that a rank is built from."""

    settings: RankSettings
    spec: ModelSpec
    shard: Shard
    folder: str  # the checkpoint's
    dtype: str
    max_model_len: int
    eos_tokens: tuple[int, ...]
    segment: str | None  # the region's name
    depth: int  # the most steps in flight
    kv_pages: int | None = None  # after a restart, what the scheduler has been handing out
    rendezvous: str = ""  # a file in a folder that a host's ranks have to themselves
    host: HostConfig | None = None
    store_fd: int | None = None  # the first rank serves the hosts' store, on this inherited socket

    def cache_layout(self) -> CacheLayout:
        own = self.shard
        shards = plan_shards(self.spec, own.stages, own.tensor_ranks, own.context_ranks)
        ranks = [cache_shapes(self.spec, shard) for shard in shards]
        itemsize = ELEMENT_BYTES[self.dtype]
        return lay_out(ranks, own.index, itemsize, self.max_model_len)

    def paging(self) -> Paging:
        """The same for every rank, and for the scheduler."""
        if not (sliding := self.cache_layout().sliding):
            return Paging()
        in_flight = self.depth * self.settings.max_num_batched_tokens
        return Paging(sliding, lookahead=max(in_flight, self.spec.longest_span))


class Step(Struct, frozen=True, tag=True):
    plan: Plan


class Register(Struct, frozen=True, tag=True):
    """Comes before the first plan that names the options' key. It outlasts a sleep."""

    options: TokenOptions


class Unregister(Struct, frozen=True, tag=True):
    """No later plan opens a sequence with this key. It gets no report."""

    key: bytes


class MemoryState(Struct, frozen=True, tag=True):
    """What a rank is to keep in memory from now on. Its slots and items go with its KV cache."""

    weights: Literal["device", "host", "disk"] = "device"
    kv_cache: bool = True


class LoadWeights(Struct, frozen=True, tag=True):
    """Weights on the device are overwritten, and any others dropped. Slots and items go."""

    folder: str  # these three take the place of the RankConfig's
    spec: ModelSpec
    eos_tokens: tuple[int, ...]
    new_tokenizer: bool  # if so, no options are registered


class SetProfiler(Struct, frozen=True, tag=True):
    kind: ProfileKind | None  # None stops it


class Ready(Struct, frozen=True, tag=True):
    status: WorkerStatus
    kv_pages: int
    build: str


class Done(Struct, frozen=True, tag=True):
    result: StepResult  # only the last stage's has samples and scores


class Registered(Struct, frozen=True, tag=True):
    """To a `Register` that is slow to build, once it is built. Steps go on meanwhile."""

    key: bytes


class Acknowledged(Struct, frozen=True, tag=True):
    """To `MemoryState`, `LoadWeights` or `SetProfiler`."""

    refusal: str | None = None  # the rank lives on
    trace: Trace | None = None


class Failed(Struct, frozen=True, tag=True):
    """A rank's last report."""

    reason: str
    by_peer: bool = False  # another rank died or hung, and that one's failure says more
    host_lost: bool = False  # the engine says this of a rank whose host it no longer hears


class DeviceProbe(Struct, frozen=True, tag=True):
    """What a host's ranks would compute with, before any has started."""

    build: str
    shares_gpu: bool


Command = RankConfig | Step | Register | Unregister | MemoryState | LoadWeights | SetProfiler
Report = Ready | Done | Registered | Acknowledged | Failed
