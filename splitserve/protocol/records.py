"""What callers send and get, whatever the protocol. `proto/splitserve/v1` documents each field."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

Detail = Literal["auto", "low", "high"]
FinishReason = Literal["stop", "length", "tool_calls", "abort"]
ToolChoice = Literal["auto", "none", "required"]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
State = Literal["starting", "ready", "recovering", "sleeping", "draining"]
WakeTag = Literal["weights", "kv_cache"]
ProfileKind = Literal["torch", "cuda"]


class Media(Struct, frozen=True):
    """The bytes of one file. Its content decides its format."""

    kind: ClassVar[str]
    data: bytes = b""
    detail: Detail = "auto"
    url: str = ""  # in place of `data`; the edge fetches it, so the engine never sees one

    def __repr__(self) -> str:
        source = "<url>" if self.url else f"<{len(self.data)} bytes>"  # a URL may hold a secret
        return f"{type(self).__name__}({source}, detail={self.detail!r})"


class Image(Media, frozen=True):
    kind = "image"


class Video(Media, frozen=True):
    kind = "video"


class Audio(Media, frozen=True):
    kind = "audio"


class Document(Media, frozen=True):
    """A PDF or a TIFF. The model sees each page as a picture."""

    kind = "document"


class Tool(Struct, frozen=True):
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: str | None = None  # a JSON schema of an object, as JSON text; None takes nothing


class ToolCall(Struct, frozen=True):
    """A call of a tool. In a stream it comes in deltas, of which the first has the id and name."""

    id: str = ""
    name: str = ""
    arguments: str = ""  # JSON text
    index: int = 0  # among the calls of its answer
    complete: bool = False  # set in its last delta, which a call that was cut off never gets


class Message(Struct, frozen=True):
    role: str  # system, developer, user, assistant or tool
    parts: tuple[str | Media, ...]
    tool_calls: tuple[ToolCall, ...] = ()  # those that an assistant made
    tool_call_id: str = ""  # the call that a tool's message answers
    reasoning: str = ""  # what an assistant thought first


class StructuredOutputs(Struct, frozen=True, kw_only=True):
    """A constraint on the answer. Exactly one field is set."""

    json_schema: str | None = None  # as JSON text
    regex: str | None = None
    choice: tuple[str, ...] = ()


class Sampling(Struct, frozen=True, kw_only=True):
    """How to choose tokens and when to stop. None leaves an option at the model's default."""

    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None  # signed 64 bits
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    logit_bias: dict[int, float] = {}
    bad_words: tuple[str, ...] = ()
    structured_outputs: StructuredOutputs | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    logprobs: int | None = None  # how many alternatives; 0 reports the chosen token alone
    prompt_logprobs: int | None = None
    allowed_token_ids: tuple[int, ...] = ()  # none: all


class Request(Struct, frozen=True, kw_only=True):
    """One generation. Exactly one of `messages`, `prompt` and `prompt_token_ids` is set."""

    messages: tuple[Message, ...] = ()
    prompt: str | None = None  # no chat template is applied, and control tokens in it count
    prompt_token_ids: tuple[int, ...] = ()
    sampling: Sampling = Sampling()
    model: str | None = None
    priority: int = 0  # lower goes first
    cache_salt: str = ""
    add_generation_prompt: bool | None = None  # None: unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] = {}
    return_token_ids: bool = False  # the prompt's; a reply always has the generated ones
    return_digests: bool = False
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    allowed_tools: tuple[str, ...] = ()  # the names that may be called; none: all
    parallel_tool_calls: bool | None = None  # None: as many calls as the format allows
    reasoning_effort: ReasoningEffort | None = None
    parse_reasoning: bool = False  # report it apart, also with no tools and no `reasoning_effort`
    score_token_ids: tuple[tuple[int, ...], ...] = ()  # answers to score, in place of generating
    add_special_tokens: bool | None = None  # such as the start token; None: as transformers does
    clamp_max_tokens: bool = False  # lower it to the room in the context, in place of refusing

    @property
    def choices(self) -> int:
        return len(self.score_token_ids) or self.sampling.n or 1


class TokenLogprob(Struct, frozen=True):
    """A token under the model's own distribution, before penalties and temperature."""

    token_id: int
    logprob: float
    rank: int  # 1 is the likeliest; ties go to the lower id
    text: str
    token_bytes: bytes  # exact, also where the token is a part of a character
    top: tuple["TokenLogprob", ...] = ()


class StepDigest(Struct, frozen=True):
    """Hashes, in hex, of what one token was chosen from."""

    logits: str
    distribution: str


class Usage(Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int  # over all choices
    cached_tokens: int  # prompt tokens that the prefix cache supplied
    reasoning_tokens: int = 0  # those of the completion tokens that were reasoning


class Reply(Struct, frozen=True, kw_only=True):
    """What one choice has gained since its previous reply: at least one token, unless aborted.

    An answer is its reasoning, then its text, then its tool calls.
    """

    index: int = 0
    text: str = ""
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[TokenLogprob, ...] = ()  # one for each token, if asked for
    digests: tuple[StepDigest, ...] = ()  # likewise
    finish_reason: FinishReason | None = None  # set in a choice's last reply
    stop_reason: str | int | None = None  # the caller's stop string or id that ended it
    seed: int = 0
    prompt_token_ids: tuple[int, ...] = ()  # in choice 0's first reply, if asked for
    prompt_logprobs: tuple[TokenLogprob, ...] = ()  # likewise; from the second prompt token on
    usage: Usage | None = None  # set in the stream's last reply
    checkpoint_digest: str = ""  # in every reply: of the weights that made the answer
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


def join_replies(replies: Iterable[Reply]) -> list[Reply]:
    """A stream as one whole reply for each choice, in order. Each has the request's usage."""
    choices: dict[int, list[Reply]] = {}
    usage, digest = None, ""
    for reply in replies:
        choices.setdefault(reply.index, []).append(reply)
        usage, digest = reply.usage or usage, reply.checkpoint_digest or digest
    return [
        Reply(
            index=index,
            text="".join(piece.text for piece in pieces),
            token_ids=tuple(token for piece in pieces for token in piece.token_ids),
            logprobs=tuple(logprob for piece in pieces for logprob in piece.logprobs),
            digests=tuple(digest for piece in pieces for digest in piece.digests),
            finish_reason=pieces[-1].finish_reason,
            stop_reason=pieces[-1].stop_reason,
            seed=pieces[0].seed,
            prompt_token_ids=pieces[0].prompt_token_ids,
            prompt_logprobs=pieces[0].prompt_logprobs,
            usage=usage,
            checkpoint_digest=digest,
            reasoning="".join(piece.reasoning for piece in pieces),
            tool_calls=_join_calls(delta for piece in pieces for delta in piece.tool_calls),
        )
        for index, pieces in sorted(choices.items())
    ]


def _join_calls(deltas: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    calls = (list(call) for _, call in groupby(deltas, key=lambda delta: delta.index))
    return tuple(
        replace(
            call[0],
            arguments="".join(delta.arguments for delta in call),
            complete=call[-1].complete,
        )
        for call in calls
    )


class ModelInfo(Struct, frozen=True, kw_only=True):
    names: tuple[str, ...]  # replies use the first
    family: str
    dtype: str
    max_model_len: int
    vocab_size: int
    media_kinds: tuple[str, ...]
    fingerprint: str
    checkpoint_digest: str = ""
    quantization: str = ""


class TokenizerInfo(Struct, frozen=True, kw_only=True):
    special_tokens: dict[str, str] = {}  # by transformers' names, such as eos_token
    chat_template: str | None = None


class PoolStatus(Struct, frozen=True, kw_only=True):
    """KV pages or region blocks. The four states add up to `total`."""

    total: int = 0
    free: int = 0
    cached: int = 0
    held: int = 0
    quarantined: int = 0


class EncoderStatus(Struct, frozen=True, kw_only=True):
    address: str
    state: str  # ready, or why it takes no work
    pid: int = 0  # on its own host
    active_calls: int = 0  # from this decoder
    pending_pieces: int = 0  # tiles, frame groups or windows that those calls have yet to get
    region_bytes: int = 0  # of rows handed over through shared memory
    stream_bytes: int = 0  # of rows handed over in gRPC messages


class HostStatus(Struct, frozen=True, kw_only=True):
    """One of a decoder's hosts, other than the first."""

    node_rank: int
    state: str  # awaited, joined, lost, or refused and why
    hostname: str = ""  # these two are empty while it is awaited
    address: str = ""


class MemoryBudget(Struct, frozen=True):
    """How a rank divides its share of a device. The KV cache gets what the other three leave."""

    share_bytes: int = 0
    weights_bytes: int = 0
    step_bytes: int = 0  # the measured peak of the largest step
    outside_bytes: int = 0  # what torch does not count, such as libraries and the CUDA context
    kv_cache_bytes: int = 0


class DroppedCandidate(Struct, frozen=True):
    name: str
    reason: str  # what it did, such as "gave other bits than the plain form"


class AutotuneResult(Struct, frozen=True, kw_only=True):
    """Which form of one computation a rank uses. All that it could keep give the same bits."""

    subject: str
    kept: str  # the fastest candidate, or "plain"
    speedup: float = 1.0  # over the plain form, on the trial's inputs
    dropped: tuple[DroppedCandidate, ...] = ()  # not those that were only slower


class WorkerStatus(Struct, frozen=True, kw_only=True):
    pid: int
    stage: int
    tensor_rank: int
    device: str
    kernels: str
    memory: MemoryBudget = MemoryBudget()
    autotune: tuple[AutotuneResult, ...] = ()
    context_rank: int = 0
    node_rank: int = 0  # its host, on which `pid` and `device` lie


class Status(Struct, frozen=True, kw_only=True):
    state: State
    running: int = 0
    waiting: dict[str, int] = {}  # by what they wait for: slot, kv_cache, region, encoder, update
    preemptions: int = 0
    restarts: int = 0
    encoders: tuple[EncoderStatus, ...] = ()
    workers: tuple[WorkerStatus, ...] = ()
    kv_cache: PoolStatus = PoolStatus()
    region: PoolStatus = PoolStatus()
    checkpoint_digest: str = ""
    weight_updates: int = 0
    updating: bool = False
    kv_cache_held: dict[str, int] = {}  # pages of full_attention, sliding_window, recurrent_state
    hosts: tuple[HostStatus, ...] = ()


class Trace(Struct, frozen=True):
    """What the profiler recorded in one process."""

    name: str  # a file name with its suffix, and no folder
    data: bytes

    def __repr__(self) -> str:
        return f"Trace({self.name!r}, <{len(self.data)} bytes>)"
