"""One choice of one request, as the scheduler sees it: tokens and counts."""

from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from hashlib import blake2b

from msgspec import Struct

from decoder_service.plan import EmbeddingRows, SamplerSpec
from decoder_service.scheduler.blocks import Item
from decoder_service.scheduler.ngrams import NgramIndex
from decoder_service.scheduler.scores import ScoreSheet
from decoder_service.scheduler.sliding import SlidingTable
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

        0 ........ computed ....... planned ........ length + pending
          in KV          in flight         wanted

    A prefix hit starts the first two above zero, and a preemption sets them back. Drafts take
    `planned` past what is wanted, so nothing more is planned until they return.
    """

    prompt: tuple[int, ...]  # a request's choices share it
    max_length: int  # of prompt and answer together
    sampler: SamplerSpec = field(default_factory=SamplerSpec)
    media: tuple[Placement, ...] = ()
    rotary: tuple[int, ...] = ()  # these two are only passed on, in `Open`
    rotary_shift: int = 0
    priority: int = 0
    salt: bytes = b""
    output: list[int] = field(default_factory=list)  # an answer to score is there from the start
    prompt_keys: list[bytes] = field(default_factory=list)  # of its full pages; shared too

    length: int = field(init=False)  # of prompt and output
    prompt_length: int = field(init=False)
    given_length: int = field(init=False)  # `length` before any token was sampled
    sheet: ScoreSheet | None = field(init=False)
    order: tuple[int, int] = (0, 0)  # priority, then arrival
    cached_tokens: int = 0  # the prefix hit that its first token was computed from
    crashes: int = 0  # of the pipeline with this sequence in flight, since its last new token
    finished: bool = False
    wait: WaitReason | None = None

    # What it holds while it is admitted.
    slot: int = -1
    pages: list[int] = field(default_factory=list)  # of full attention
    sliding: tuple[SlidingTable, ...] = ()
    room: int = 0  # it has pages of every kind for the positions before this
    held_items: dict[Item, int] = field(default_factory=dict)  # until this position is computed
    runs: deque[tuple[PlaceholderRange, Item]] = field(default_factory=deque)  # not wholly planned
    leader: "Sequence | None" = None  # while it waits for that one to fill the pages they share

    computed: int = 0
    planned: int = 0
    pending: int = 0  # tokens that steps in flight will sample
    in_flight: int = 0  # steps
    last_step: int = 0
    releasing: bool = False  # preempted or finished; it holds on until its steps return
    opened_length: int = 0  # the tokens that `Open` gave the ranks; 0 before its first chunk
    pages_sent: int = 0
    pages_published: int = 0
    forced: tuple[int, ...] = ()  # by its grammar, after its last token
    ngrams: NgramIndex | None = None  # from the first step that has room for its drafts
    _later_keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.prompt)
        self.length = self.given_length = self.prompt_length + len(self.output)
        self.sheet = self._blank_sheet()
        self._hash_pages(self.prompt_keys, self.prompt_length // PAGE_TOKENS)
        self._hash_pages(self._later_keys, self.length // PAGE_TOKENS)

    def fork(self, sampler: SamplerSpec, max_length: int, output: Iterable[int] = ()) -> "Sequence":
        """Another choice of the same request."""
        shared = self.media, self.rotary, self.rotary_shift, self.priority, self.salt
        return Sequence(self.prompt, max_length, sampler, *shared, [*output], self.prompt_keys)

    @property
    def open_sheet(self) -> ScoreSheet | None:
        """Its sheet, until the first token. By then all scores are in."""
        return None if self.generated else self.sheet

    @property
    def generated(self) -> int:
        return self.length - self.given_length

    @property
    def awaits_drafts(self) -> bool:
        return self.planned >= self.length + self.pending and not self.releasing

    def append(self, token: int) -> None:
        self.output.append(token)
        self.length += 1

    def truncate(self, generated: int) -> None:
        """For one that ends among the tokens of a single step: drops those after its last."""
        self.length = self.given_length + generated
        del self.output[self.length - self.prompt_length :]

    def token_ids(self, start: int, end: int) -> tuple[int, ...]:
        if end <= (split := self.prompt_length):
            return self.prompt[start:end]
        return (*self.prompt[start:], *self.output[max(start - split, 0) : end - split])

    def reset(self) -> None:
        """Forgets its place in the engine. Its tokens stay, so it can be admitted again."""
        self.slot = -1
        self.pages = []
        for table in self.sliding:
            table.start(0)
        self.runs.clear()
        self.leader = self.ngrams = None
        self.releasing = False
        self.room = self.computed = self.planned = self.pending = self.in_flight = 0
        self.opened_length = self.pages_sent = self.pages_published = 0
        if not self.generated:
            self.sheet = self._blank_sheet()

    def computable(self) -> int:
        """How many positions could be planned now."""
        wanted = self.length + self.pending
        if self.releasing or self.leader or not self.planned < wanted < self.max_length:
            return 0
        if not self.runs and wanted <= self.room:  # as for nearly every stream, at half the cost
            return wanted - self.planned
        end = min(wanted, self.room)
        for run, item in self.runs:
            if item.ready_rows < run.first_row + run.count or end < run.end:
                ready = 0 if run.whole else max(0, item.ready_rows - run.first_row)
                end = min(end, run.position + ready)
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

    def uncut_pages(self, count: int) -> int:
        """The most pages, up to `count`, whose end cuts no run."""
        for run in reversed(self.whole_runs()) if count else ():
            if run.position < count * PAGE_TOKENS < run.end:
                count = run.position // PAGE_TOKENS
        return count

    def may_grow(self) -> bool:
        return (
            self.slot >= 0 and not self.releasing and self.length + self.pending < self.max_length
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
        """A hash of all that a full page's KV depends on: the salt, and all inputs to its end."""
        if (later := index - len(self.prompt_keys)) < 0:
            return self.prompt_keys[index]
        self._hash_pages(self._later_keys, index + 1)
        return self._later_keys[later]

    def page_keys(self) -> list[bytes]:
        """Of all the pages that its tokens fill."""
        self._hash_pages(self._later_keys, self.length // PAGE_TOKENS)
        return self.prompt_keys + self._later_keys

    def _hash_pages(self, keys: list[bytes], count: int) -> None:
        """Embedding rows all have the same token id, so an item's key enters at its first row."""
        done = len(self.prompt_keys) + len(self._later_keys)
        key = (self._later_keys or self.prompt_keys or [blake2b(self.salt).digest()])[-1]
        for start in range(done * PAGE_TOKENS, count * PAGE_TOKENS, PAGE_TOKENS):
            digest = blake2b(key, digest_size=16)
            digest.update(array("i", self.token_ids(start, start + PAGE_TOKENS)))
            for placement in self.media:
                offset = placement.runs[0].position - start
                if 0 <= offset < PAGE_TOKENS:
                    digest.update(bytes([offset]) + placement.key)
            keys.append(key := digest.digest())

    def _blank_sheet(self) -> ScoreSheet | None:
        if (alternatives := self.sampler.prompt_logprobs) is None:
            return None
        return ScoreSheet(range(self.sampler.scored_from, self.given_length), alternatives)
