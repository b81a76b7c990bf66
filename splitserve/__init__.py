"""A server for multimodal language models, and its client."""

import importlib
import sys
from typing import TYPE_CHECKING

from splitserve.protocol import errors, records
from splitserve.protocol.errors import (
    AuthenticationError,
    ContextLengthError,
    DeadlineExceededError,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    PermissionDeniedError,
    SplitserveError,
    StartupError,
    UnavailableError,
)
from splitserve.protocol.records import (
    Audio,
    AutotuneResult,
    Document,
    DroppedCandidate,
    EncoderStatus,
    HostStatus,
    Image,
    Media,
    MemoryBudget,
    Message,
    ModelInfo,
    PoolStatus,
    Reply,
    Request,
    Sampling,
    Status,
    StepDigest,
    StructuredOutputs,
    TokenizerInfo,
    TokenLogprob,
    Tool,
    ToolCall,
    Trace,
    Usage,
    Video,
    WorkerStatus,
    join_replies,
)

__all__ = [
    "LLM",
    "AsyncClient",
    "Audio",
    "AuthenticationError",
    "AutotuneResult",
    "Client",
    "ContextLengthError",
    "DeadlineExceededError",
    "Document",
    "DroppedCandidate",
    "EncoderStatus",
    "HostStatus",
    "Image",
    "InvalidRequestError",
    "Media",
    "MemoryBudget",
    "Message",
    "ModelInfo",
    "NotFoundError",
    "OverloadedError",
    "PermissionDeniedError",
    "PoolStatus",
    "Reply",
    "Request",
    "Sampling",
    "SplitserveError",
    "StartupError",
    "Status",
    "StepDigest",
    "StructuredOutputs",
    "TokenLogprob",
    "TokenizerInfo",
    "Tool",
    "ToolCall",
    "Trace",
    "UnavailableError",
    "Usage",
    "Video",
    "WorkerStatus",
    "join_replies",
    "load_media",
]

# Imports and pickles that name these two modules by their released paths.
sys.modules.update({"splitserve.errors": errors, "splitserve.records": records})

if TYPE_CHECKING:
    from splitserve.client import AsyncClient, Client, load_media
    from splitserve.launcher.llm import LLM
else:

    def __getattr__(name):
        # The client loads gRPC, which `splitserve --help` and users of the records do not need.
        if name in __all__:
            module = "splitserve.launcher.llm" if name == "LLM" else "splitserve.client"
            return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
