"""What the leader and a follower say to each other, as msgpack on gRPC."""

from msgspec import Struct

from decoder_service.worker.messages import CHANNEL_OPTIONS, Command, RankConfig, Report

SERVICE = "splitserve.internal.Hosts"
JOIN = "Join"  # `FromFollower` up and `FromLeader` down, for as long as both live
READ = "Read"  # an `UpdateFile` up, and its bytes down

_PING_INTERVAL_S, _PING_TIMEOUT_S = 2, 8
SILENCE_S = _PING_INTERVAL_S + _PING_TIMEOUT_S  # after which each side gives up on the other
LINK_OPTIONS = (
    *CHANNEL_OPTIONS,
    ("grpc.keepalive_time_ms", 1000 * _PING_INTERVAL_S),
    ("grpc.keepalive_timeout_ms", 1000 * _PING_TIMEOUT_S),
    ("grpc.http2.ping_timeout_ms", 1000 * _PING_TIMEOUT_S),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
)


class Hello(Struct, frozen=True, tag=True):
    """A follower's first message. Its form must stay, so that another release can be refused."""

    node_rank: int
    hostname: str
    address: str  # its own, on the way to the leader
    facts: dict[str, str]
    shares_gpu: bool


class WeightUpdate(Struct, frozen=True, kw_only=True):
    """Weights that came after the start, and so are not those of a follower's own MODEL."""

    folder: str  # the leader's snapshot, by which commands name them
    digest: str
    model: str  # where a follower may find them
    revision: str | None
    small_files: tuple[str, ...]  # a follower always reads these from the leader
    weight_files: tuple[str, ...]  # and these if it does not find them


class UpdateFile(Struct, frozen=True):
    folder: str
    name: str


class HoldUpdates(Struct, frozen=True, tag=True):
    """Keep these at hand, and no others. Steps go on meanwhile."""

    number: int
    updates: tuple[WeightUpdate, ...]


class Holding(Struct, frozen=True, tag=True):
    number: int  # of the `HoldUpdates`
    refusal: str | None = None


class LaunchRanks(Struct, frozen=True, tag=True):
    life: int
    configs: tuple[RankConfig, ...]  # of the follower's ranks


class HaltRanks(Struct, frozen=True, tag=True):
    """It gets no answer. The next `LaunchRanks` waits for it on the follower."""


class RankReport(Struct, frozen=True, tag=True):
    life: int  # of the `LaunchRanks`, so that a late report cannot reach the next life
    rank: int  # among all hosts' ranks
    report: Report


FromLeader = Command | HoldUpdates | LaunchRanks | HaltRanks
FromFollower = Hello | Holding | RankReport
