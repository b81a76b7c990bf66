"""Every flag of the services. The command line and the environment are derived from these."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from splitserve.protocol.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MIB = 2**20
DAY_S = 86400
DECODER_SHARE, ENCODER_SHARE = 0.7, 0.2  # of one device; the rest is left for others


@dataclass(frozen=True)
class Flag:
    """How a setting appears on the command line. One that is on by default is `--no-NAME`."""

    help: str
    aliases: tuple[str, ...] = ()  # these have no environment variable
    opposite: str = ""  # a switch's flag that asks for its default
    synonyms: Mapping[str, Any] = field(default_factory=dict, hash=False)  # words for values
    size: bool = False  # reads `512MiB` or `2GB`
    least: float = 1  # for a number
    most: float = 2**63 - 1
    key: bool = False  # a secret, sent in a header
    device: bool = False  # reads `auto`, `cpu` or `cuda:N`


def _port(protocol: str, *aliases: str) -> Flag:
    return Flag(f"The {protocol} port; 0 takes a free one.", aliases, least=0, most=65535)


def _share(help: str, *aliases: str) -> Flag:
    return Flag(help, aliases, least=0.0001, most=1)


@dataclass(frozen=True, kw_only=True)
class ServiceSettings:
    model: str = DEFAULT_MODEL
    revision: Annotated[str | None, Flag("The model's branch, tag or commit on the hub.")] = None
    served_model_name: Annotated[
        tuple[str, ...], Flag("A name to answer to; the first labels the metrics. Repeats.")
    ] = ()
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        Flag(
            "The type of weights, KV cache and embeddings; auto is the checkpoint's.",
            synonyms={"half": "float16", "float": "float32"},
        ),
    ] = "auto"
    quantization: Annotated[
        str | None,
        Flag(
            "With int8, quantise an unquantised checkpoint's weights as they load.",
            synonyms={"none": None},
        ),
    ] = None
    device: Annotated[
        str, Flag("Where to compute: cpu, cuda:N, or auto for a GPU if there is one.", device=True)
    ] = "auto"
    enforce_eager: Annotated[
        bool, Flag("On a GPU, use the plain kernels: choose no tiles and capture no graphs.")
    ] = False

    host: Annotated[str, Flag("The address to listen on.")] = "127.0.0.1"
    grpc_port: Annotated[int, _port("gRPC")] = 50051
    http_port: Annotated[int, _port("HTTP", "--port")] = 8000
    api_key: Annotated[
        tuple[str, ...], Flag("A key that callers must present. Repeats.", key=True)
    ] = ()
    admin_key: Annotated[
        str | None, Flag("The key for admin calls that change state.", key=True)
    ] = None
    ssl_certfile: Annotated[str | None, Flag("Serve TLS with this PEM certificate chain.")] = None
    ssl_keyfile: Annotated[str | None, Flag("The certificate's PEM private key.")] = None
    max_request_size: Annotated[int, Flag("The largest request.", size=True)] = 256 * MIB

    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], Flag("The least level to log.")
    ] = "info"
    log_format: Annotated[Literal["text", "json"], Flag("How to write log lines.")] = "text"
    drain_timeout: Annotated[
        float,
        Flag("Seconds that running requests get to finish after SIGTERM.", least=0, most=DAY_S),
    ] = 20.0

    def __post_init__(self) -> None:
        for name, (kind, flag) in flags_of(type(self)).items():
            if problem := _problem(getattr(self, name), kind, flag):
                raise StartupError(f"--{name.replace('_', '-')} {problem}.")
        if not self.model:
            raise StartupError("The model is empty; give a hub name or a folder.")
        if self.quantization not in (None, "int8"):
            raise StartupError(
                f"--quantization takes only int8, not {self.quantization!r}. A checkpoint that is "
                "already quantised needs no flag, since its config.json names the format."
            )
        if bool(self.ssl_certfile) != bool(self.ssl_keyfile):
            raise StartupError("TLS needs both --ssl-certfile and --ssl-keyfile.")
        if self.grpc_port == self.http_port != 0:
            raise StartupError(
                f"--grpc-port and --http-port are both {self.grpc_port}; change one."
            )


@dataclass(frozen=True, kw_only=True)
class MediaLimits(ServiceSettings):
    """The encoder's flags that `serve` takes as they are."""

    max_image_pixels: Annotated[int, Flag("The most pixels in one picture.")] = 256_000_000


@dataclass(frozen=True, kw_only=True)
class EncoderSettings(MediaLimits):
    grpc_port: Annotated[int, _port("gRPC")] = 50052
    http_port: Annotated[int, _port("HTTP", "--port")] = 8001  # none on a `unix:` host
    memory_fraction: Annotated[
        float, _share("The encoder's share of its device's memory.", "--gpu-memory-utilization")
    ] = ENCODER_SHARE


@dataclass(frozen=True, kw_only=True)
class DecoderSettings(ServiceSettings):
    encoder: Annotated[tuple[str, ...], Flag("An encoder's HOST:PORT. Repeats.")] = ()
    encoder_ca_file: Annotated[
        str | None, Flag("Reach encoders over TLS, trusting this PEM certificate.")
    ] = None
    encoder_timeout: Annotated[
        float,
        Flag(
            "Seconds to wait for an encoder to appear, or for a sign of life from one.",
            least=0.001,
            most=DAY_S,
        ),
    ] = 120.0
    step_timeout: Annotated[
        float,
        Flag(
            "Seconds that one step may take before the workers are restarted.",
            least=0.001,
            most=DAY_S,
        ),
    ] = 120.0

    chat_template: Annotated[str | None, Flag("A Jinja chat template, or its file.")] = None
    max_model_len: Annotated[
        int | None,
        Flag(
            "The most tokens in prompt and answer together. The default, auto, is the model's, "
            "lowered with a log line to what fits in memory.",
            synonyms={"auto": None, "-1": None},
        ),
    ] = None
    mm_processor_kwargs: Annotated[
        dict[str, Any], Flag("Default options for media preprocessing, as JSON.")
    ] = field(default_factory=dict)

    pp: Annotated[int, Flag("Pipeline stages.", ("--pipeline-parallel-size",))] = 1
    tp: Annotated[int, Flag("Ranks that divide each layer.", ("--tensor-parallel-size",))] = 1
    pcp: Annotated[
        int,
        Flag("Ranks that divide each prompt.", ("--prefill-context-parallel-size",), most=64),
    ] = 1
    executor: Annotated[
        Literal["process", "inproc"], Flag("Run ranks as processes, or one rank in the engine's.")
    ] = "process"

    nnodes: Annotated[int, Flag("The hosts that share the stages.", most=1024)] = 1
    node_rank: Annotated[
        int, Flag("Which of them this is. Host 0 has the first stage, and serves.", least=0)
    ] = 0
    master_addr: Annotated[
        str, Flag("Host 0's address or name, on which it listens for the others.")
    ] = "127.0.0.1"
    master_port: Annotated[int, Flag("The port on which it does.", most=65535)] = 29501
    master_ca_file: Annotated[
        str | None,
        Flag("Reach host 0 over TLS, trusting this PEM certificate; default: --ssl-certfile."),
    ] = None
    node_timeout: Annotated[
        float, Flag("Seconds that requests wait for a host that was lost.", least=0, most=DAY_S)
    ] = 120.0
    headless: Annotated[bool, Flag("Serve no requests, as on every host but host 0.")] = False

    async_scheduling: Annotated[
        bool, Flag("Do not schedule a step while the last one runs.", opposite="--async-scheduling")
    ] = True
    prefix_cache: Annotated[
        bool,
        Flag(
            "Do not reuse the KV of prompts seen before.",
            ("--no-enable-prefix-caching",),
            opposite="--enable-prefix-caching",
        ),
    ] = True
    max_num_batched_tokens: Annotated[int, Flag("The most tokens in one step.")] = 512
    max_num_seqs: Annotated[int, Flag("The most sequences that run at once.")] = 256
    speculate: Annotated[
        int,
        Flag("The most draft tokens for a sequence in one step; 0 turns it off.", least=0, most=64),
    ] = 15

    memory_fraction: Annotated[
        float | None,
        _share(
            f"The share of each device's memory; default: {DECODER_SHARE}, "
            "with a KV cache of at most 131,072 tokens or one context on the CPU.",
            "--gpu-memory-utilization",
        ),
    ] = None
    kv_cache_tokens: Annotated[int | None, Flag("The KV cache's size in tokens.")] = None
    kv_cache_size: Annotated[int | None, Flag("The KV cache's size on a rank.", size=True)] = None
    region_size: Annotated[int | None, Flag("The shared-memory region's size.", size=True)] = None

    max_queued_requests: Annotated[int, Flag("The most open requests; `n` counts n times.")] = 4096
    max_queued_media_size: Annotated[
        int, Flag("The most media bytes in all open requests.", size=True)
    ] = 4096 * MIB
    max_media_items: Annotated[int, Flag("The most media items in one request.", least=0)] = 128
    max_stop_strings: Annotated[int, Flag("The most stop strings in one request.", least=0)] = 256
    max_logprobs: Annotated[int, Flag("The most alternatives reported for a token.", least=0)] = 20
    max_schema_size: Annotated[
        int, Flag("The largest schema, regex, or list of choices, bad words or stops.", size=True)
    ] = MIB
    max_unread_tokens: Annotated[
        int, Flag("How many tokens a reader may fall behind before its stream is ended.")
    ] = 32768
    allowed_media_hosts: Annotated[
        tuple[str, ...], Flag("A host that media URLs may point to. Repeats.")
    ] = ()
    allowed_origins: Annotated[
        tuple[str, ...], Flag("A web page's origin that may call the HTTP API (CORS). Repeats.")
    ] = ()
    media_fetch_timeout: Annotated[
        float, Flag("Seconds to fetch all the media URLs of one request.", least=0.001, most=DAY_S)
    ] = 30.0
    ignore_tools: Annotated[bool, Flag("Accept `tools` in requests, and ignore them.")] = False
    reasoning_parser: Annotated[
        Literal["auto", "none"],
        Flag(
            "With auto, every answer has its reasoning apart.",
            synonyms=dict.fromkeys(("qwen3", "deepseek_r1", "gemma4"), "auto"),
        ),
    ] = "none"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.executor == "inproc" and self.pp * self.tp * self.pcp > 1:
            raise StartupError(
                "--executor inproc runs one rank; drop it, or drop --pp, --tp and --pcp."
            )
        if self.kv_cache_tokens and self.kv_cache_size:
            raise StartupError("Give --kv-cache-tokens or --kv-cache-size, not both.")
        for address in self.encoder:
            check_address(address, "--encoder")
        self._check_hosts()

    def _check_hosts(self) -> None:
        if self.nnodes > self.pp:
            raise StartupError(
                f"--nnodes is {self.nnodes} and --pp is {self.pp}, but each host takes whole "
                "stages; raise --pp, and keep --tp and --pcp to what one host has."
            )
        if self.node_rank >= self.nnodes:
            raise StartupError(
                f"--node-rank is {self.node_rank}, but --nnodes is {self.nnodes}; count from 0."
            )
        if self.headless and not self.node_rank:
            raise StartupError("--headless is for hosts other than 0; give a --node-rank.")
        if self.master_addr.count(":") == 1 or "/" in self.master_addr:
            raise StartupError(
                f"--master-addr takes an address or a name alone, not {self.master_addr!r}; the "
                "port is --master-port."
            )


@dataclass(frozen=True, kw_only=True)
class ServerSettings(DecoderSettings, MediaLimits):
    """Both services, as the launcher runs them."""

    num_encoders: Annotated[
        int | None,
        Flag("Encoders to start; default: 1, or none with --encoder.", least=0, most=64),
    ] = None
    encoder_device: Annotated[
        str | None, Flag("Where the encoders compute; default: on --device.", device=True)
    ] = None
    encoder_memory_fraction: Annotated[
        float | None,
        _share(
            "The share of their device's memory that the encoders divide among them; "
            f"default: {ENCODER_SHARE}, or what --memory-fraction leaves."
        ),
    ] = None

    @property
    def private_encoders(self) -> int:
        return int(not self.encoder) if self.num_encoders is None else self.num_encoders

    def for_decoder(self, private_encoders: tuple[str, ...] = ()) -> DecoderSettings:
        return self._narrowed(DecoderSettings, encoder=self.encoder + private_encoders)

    def for_encoder(self, address: str) -> EncoderSettings:
        return self._narrowed(
            EncoderSettings,
            host=address,
            ssl_certfile=None,
            ssl_keyfile=None,
            device=self.encoder_device or self.device,
            memory_fraction=self._encoders_share() / max(self.private_encoders, 1),
        )

    def _encoders_share(self) -> float:
        first_gpu = {"auto", "cuda", "cuda:0"}
        devices = {self.device, self.encoder_device or self.device}
        together = len(devices) == 1 or devices <= first_gpu
        taken = self.memory_fraction or DECODER_SHARE
        left = round(1 - taken, 9) if together else 1
        share = self.encoder_memory_fraction or min(ENCODER_SHARE, left)
        if not 0 < share <= left:
            raise StartupError(
                f"--memory-fraction {taken:g} leaves {left:g} of the device, too "
                "little for --encoder-memory-fraction; lower one, or choose an --encoder-device."
            )
        return share

    def _narrowed(self, kind: "type[Settings]", **changes: Any) -> "Settings":
        return kind(**{each.name: getattr(self, each.name) for each in fields(kind)} | changes)


Settings = TypeVar("Settings", bound=ServiceSettings)


def flags_of(settings: type[ServiceSettings]) -> dict[str, tuple[Any, Flag]]:
    """The type and the flag of each setting but the model, which is an argument."""
    hints = get_type_hints(settings, include_extras=True)
    return {name: get_args(hint) for name, hint in hints.items() if get_origin(hint) is Annotated}


def check_address(address: str, flag: str) -> None:
    found = re.fullmatch(r"unix:.+|(?:\[[^\s/]+\]|[^\s/:]+):([0-9]{1,5})", address)
    if not found or not 0 < int(found[1] or 1) < 65536:
        raise StartupError(f"{flag} takes the HOST:PORT of a gRPC port, not {address!r}.")


def require_linux() -> None:
    if sys.platform != "linux":
        raise StartupError(
            "The services run on Linux only; start them with `docker compose up` and use --server."
        )


def _problem(value: Any, kind: Any, flag: Flag) -> str | None:
    """What is wrong with a setting's value, as the end of a sentence."""
    if value is None or isinstance(value, bool):
        return None
    if isinstance(value, tuple):
        return next(filter(None, (_problem(each, str, flag) for each in value)), None)
    if get_origin(kind) is Literal and value not in get_args(kind):
        return f"must be one of {', '.join(get_args(kind))}, not {value!r}"
    if value == "":
        return "is empty; give it a value or leave it out"
    if flag.key and not re.fullmatch(r"[!-~]+", value):
        return "must be printable ASCII without spaces"
    if flag.device and not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]{0,2}))?", value):
        return f"must be auto, cpu or cuda:N, not {value!r}"
    if isinstance(value, int | float) and not flag.least <= value <= flag.most:
        bound = f"at most {flag.most}" if value > flag.most else f"at least {flag.least}"
        return f"must be {bound}, not {value}"
    return None
