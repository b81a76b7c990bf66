"""The plan that goes down to every rank for a step, and the result that comes back."""

from msgspec import Struct


class TokenOptions(Struct, frozen=True, kw_only=True):
    """The sampling options that name tokens. They may be large, so plans hold only their key."""

    key: bytes  # a digest of the rest
    rules: tuple[bytes, ...] = ()  # the arrays of the kernels' `TokenRules`, if there are any
    grammar: str | None = None  # in llguidance's form; once complete, it allows only an end token
    slow_to_build: bool = False  # a step would have to wait for its grammar
    allowed: bytes = b""  # a bit for each token, in int32 words, if only some may be chosen


class SamplerSpec(Struct, frozen=True, kw_only=True):
    """One sequence's sampling options: checked, and with defaults filled in."""

    seed: int = 0  # signed 64 bits
    choice: int = 0
    temperature: float = 0.0  # 0: greedy
    top_k: int = 0  # 0: off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # these two count generated tokens
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # these two count the prompt as well
    no_repeat_ngram_size: int = 0
    min_tokens: int = 0
    token_options: bytes = b""  # the key of its `TokenOptions`, if it has any
    call: int = 0  # the sequences of one call share their time for grammar masks
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    scored_from: int = 1  # the first position that `prompt_logprobs` applies to
    digests: bool = False


class NewSequence(Struct, frozen=True):
    """Gives a slot to a sequence. After a preemption, `tokens` includes what it had generated."""

    slot: int
    tokens: tuple[int, ...]
    prompt_length: int
    sampler: SamplerSpec
    # Positions (start, end) that see each other both ways. No chunk or prefix hit cuts them.
    spans: tuple[tuple[int, int], ...] = ()
    # Empty if rotary positions equal positions. Else three axes for each prompt token, flattened,
    # and after the prompt all axes are the position plus `rotary_shift`.
    rotary: tuple[int, ...] = ()
    rotary_shift: int = 0


class EmbeddingRows(Struct, frozen=True, array_like=True):
    """Consecutive positions whose inputs are consecutive embedding rows of one item."""

    item: int
    first_row: int
    position: int
    count: int


class SlidingPages(Struct, frozen=True, array_like=True):
    """A slot's next units in a sliding cache."""

    cache: int  # its index in `Paging.sliding`
    first_unit: int
    units: tuple[tuple[int, ...], ...]  # each one's pages


class Chunk(Struct, frozen=True, array_like=True, gc=False):
    """Positions `start` to `start + count` of one slot's sequence.

    The tokens at positions that `NewSequence` did not cover were sampled by earlier steps, and
    each starts a chunk. `token` holds such a token if the scheduler has seen it. It is None if the
    step that samples it is still in flight, and for positions that `NewSequence` covered.

    `drafts` are guesses at the tokens after a sampled one, whether that has been seen or not. They
    are the inputs of the chunk's other rows, so `count` is `1 + len(drafts)`, and every row draws
    a token. A draft is accepted if those before it were, and it equals the token drawn by the row
    before its own. Drafts may be any ids: the last stage finds those that a grammar forbids.

        position   start   +1   +2   +3
        input      token   d1   d2   d3
        drawn      d1      d2   x    (discarded)      three samples: d1, d2, x

    The slot's next chunk is planned only after this one has returned. It starts at the last
    sample's position, with that sample as its `token`, and so overwrites what was rejected.
    A step draws for at most `--max-num-seqs` plus `--speculate` rows.
    """

    slot: int
    start: int
    count: int
    samples: bool  # it reaches the sequence's end, so the next token is drawn
    token: int | None = None
    new_pages: tuple[int, ...] = ()  # to append to the slot's page table, prefix hits included
    rows: tuple[EmbeddingRows, ...] = ()
    sliding: tuple[SlidingPages, ...] = ()  # the units that this chunk is the slot's first to use
    drafts: tuple[int, ...] = ()  # at most `--speculate`; never in a model with recurrent layers


class EmbeddingLoad(Struct, frozen=True):
    """Where an item lies in the region. Ranks copy the ready rows that they do not have yet."""

    item: int  # its grant's number, never reused
    blocks: tuple[int, ...]
    rows: int
    ready_rows: int


class Plan(Struct, frozen=True):
    """One step, applied in the order of the fields. With no chunks it only closes and drops."""

    step: int
    closes: tuple[int, ...] = ()  # slots; no step in flight uses them
    drops: tuple[int, ...] = ()  # items; likewise
    opens: tuple[NewSequence, ...] = ()
    loads: tuple[EmbeddingLoad, ...] = ()  # every item that a chunk's `rows` name
    chunks: tuple[Chunk, ...] = ()
    timed: bool = False  # a trace wants to know what each rank did


class Score(Struct, frozen=True, array_like=True):
    """A token's log-probability and rank, and the likeliest (token, log-probability) pairs."""

    logprob: float
    rank: int
    top: tuple[tuple[int, float], ...]


class Sample(Struct, frozen=True, array_like=True, gc=False):
    slot: int
    token: int  # a valid id even beside an error, since later steps in flight take it as input
    score: Score | None = None
    digests: tuple[str, str] | None = None  # of the logits, and of the processed distribution
    error: str | None = None  # why there was no token to choose
    fault: bool = False  # the error is the server's, and not that of the sequence's options
    # What a grammar forces after this token, as a hint for drafts. Only on a chunk's last sample.
    forced: tuple[int, ...] = ()


class PromptScores(Struct, frozen=True):
    """Scores of the prompt tokens from `position` on. A chunk scores the token after each row."""

    slot: int
    position: int
    scores: tuple[Score, ...]


class Timing(Struct, frozen=True, array_like=True):
    """One rank's part in a timed step. Times are nanoseconds since the epoch."""

    stage: int
    tensor_rank: int
    context_rank: int
    pid: int
    compute: tuple[int, int]  # start and end
    load: tuple[int, int] | None = None  # likewise, if it copied rows from the region
    loaded: tuple[tuple[int, int, int], ...] = ()  # (item, rows, bytes) of that copy


class StepResult(Struct, frozen=True):
    step: int
    # In the chunks' order: one for each that samples, and one more for each draft that it accepted.
    # A sample with an error is its chunk's last.
    samples: tuple[Sample, ...] = ()
    prompt_scores: tuple[PromptScores, ...] = ()
    timings: tuple[Timing, ...] = ()  # of every rank, if the plan was timed
