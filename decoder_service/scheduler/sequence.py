"""One choice of one request, as the scheduler sees it: tokens and counts."""

from array import array
from collections import deque
from dataclasses import dataclass, field
from enum import StrEnum
from hashlib import blake2b

from msgspec import Struct

from decoder_service.plan import EmbeddingRows, SamplerSpec
from decoder_service.scheduler.blocks import Item
from decoder_service.scheduler.pages import PagePool
from shared.model.paging import PAGE_TOKENS


class WaitReason(StrEnum):
    """What keeps a sequence from running."""

    SLOT = "slot"
    KV_CACHE = "kv_cache"
    REGION = "region"
    ENCODER = "encoder"


class PlaceholderRange(Struct, frozen=True):
    """Consecutive prompt positions that take consecutive rows of a media item."""

    position: int
    first_row: int
    count: int
    whole: bool = False  # its positions see each other both ways, so nothing may cut it

    @property
    def end(self) -> int:
        return self.position + self.count


class Placement(Struct, frozen=True):
    """Where the rows of one media item go in a prompt."""

    key: bytes
    runs: tuple[PlaceholderRange, ...]

    @property
    def rows(self) -> int:
        return self.runs[-1].first_row + self.runs[-1].count

    @property
    def end(self) -> int:
        return self.runs[-1].end


@dataclass(slots=True, eq=False)
class Sequence:
    """The scheduler counts positions, and has no phases:

        0 ........ computed ....... planned ........ len(tokens) + pending
          in KV          in flight         wanted

    A prefix hit starts the first two above zero, and a preemption sets them back.
    """

    tokens: list[int]
    max_length: int  # of prompt and answer together
    sampler: SamplerSpec = field(default_factory=SamplerSpec)
    media: tuple[Placement, ...] = ()
    rotary: tuple[int, ...] = ()  # these two are only passed on, in `Open`
    rotary_shift: int = 0
    priority: int = 0
    salt: bytes = b""

    prompt_length: int = field(init=False)
    order: tuple[int, int] = (0, 0)  # priority, then arrival
    cached_tokens: int = 0  # the prefix hit that its first token was computed from
    crashes: int = 0  # of the pipeline with this sequence in flight, since its last new token
    finished: bool = False
    wait: WaitReason | None = None

    # What it holds while it is admitted.
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    held_items: dict[Item, int] = field(default_factory=dict)  # until this position is computed
    runs: deque[tuple[PlaceholderRange, Item]] = field(default_factory=deque)  # not wholly planned

    computed: int = 0
    planned: int = 0
    pending: int = 0  # tokens that steps in flight will sample
    in_flight: int = 0  # steps
    last_step: int = 0
    releasing: bool = False  # preempted or finished; it holds on until its steps return
    opened_length: int = 0  # the tokens that `Open` gave the ranks; 0 before its first chunk
    pages_sent: int = 0
    pages_published: int = 0
    _page_keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    def reset(self) -> None:
        """Forgets its place in the engine. Its tokens stay, so it can be admitted again."""
        self.slot = -1
        self.pages = []
        self.runs.clear()
        self.releasing = False
        self.computed = self.planned = self.pending = self.in_flight = 0
        self.opened_length = self.pages_sent = self.pages_published = 0

    def computable(self) -> int:
        """How many positions could be planned now."""
        wanted = len(self.tokens) + self.pending
        if self.releasing or wanted >= self.max_length:
            return 0
        room = len(self.pages) * PAGE_TOKENS
        if not self.runs and wanted <= room:  # as for nearly every stream, at half the cost
            return wanted - self.planned
        end = min(wanted, room)
        for run, item in self.runs:
            if item.ready_rows < run.first_row + run.count:
                end = run.position + (0 if run.whole else max(0, item.ready_rows - run.first_row))
                break
        return max(0, end - self.planned)

    def whole_runs(self) -> list[PlaceholderRange]:
        return [run for placement in self.media for run in placement.runs if run.whole]

    def uncut(self, count: int) -> int:
        """`count`, or the nearest size of a chunk that cuts no run: smaller, if one exists."""
        end = self.planned + count
        for run, _ in self.runs:
            if run.whole and run.position < end < run.end:
                return (run.position if run.position > self.planned else run.end) - self.planned
        return count

    def needs_page(self) -> bool:
        return (
            self.planned == len(self.pages) * PAGE_TOKENS
            and not self.releasing
            and self.planned < len(self.tokens) + self.pending < self.max_length
        )

    def take_rows(self, start: int, end: int) -> list[tuple[EmbeddingRows, Item]]:
        """The embedding rows for positions `start` to `end`, which are being planned."""
        taken = []
        while self.runs and self.runs[0][0].position < end:
            run, item = self.runs[0]
            first = max(start, run.position)
            first_row = run.first_row + first - run.position
            taken.append(
                (EmbeddingRows(item.id, first_row, first, min(end, run.end) - first), item)
            )
            if run.end > end:
                break
            self.runs.popleft()
        return taken

    def page_key(self, index: int) -> bytes:
        """A hash of all that a full page's KV depends on: the salt, and every input up to its end.

        Embedding rows all have the same token id, so an item's key enters at its first row.
        """
        keys = self._page_keys
        while len(keys) <= index:
            start = len(keys) * PAGE_TOKENS
            digest = blake2b(keys[-1] if keys else blake2b(self.salt).digest(), digest_size=16)
            digest.update(array("i", self.tokens[start : start + PAGE_TOKENS]))
            for placement in self.media:
                offset = placement.runs[0].position - start
                if 0 <= offset < PAGE_TOKENS:
                    digest.update(bytes([offset]) + placement.key)
            keys.append(digest.digest())
        return keys[index]

    def prefix_hit(self, pool: PagePool) -> list[int]:
        """The published pages that it can start from."""
        if self.sampler.prompt_logprobs is not None and len(self.tokens) == self.prompt_length:
            return []  # every prompt position must yield its logits
        most = (len(self.tokens) - 1) // PAGE_TOKENS  # the last position must
        pages = pool.find(map(self.page_key, range(most)))
        for run in reversed(self.whole_runs()) if pages else ():
            if run.position < len(pages) * PAGE_TOKENS < run.end:
                del pages[run.position // PAGE_TOKENS :]
        return pages
