"""All that the HTTP edge knows of a dialect's answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from splitserve.protocol.dialect.call import Call
from splitserve.protocol.errors import SplitserveError
from splitserve.protocol.records import Reply
from splitserve.protocol.request_ids import REQUEST_ID

Json = dict[str, Any]
Detokenize = Callable[[Sequence[int]], str]

ABORTED = "The server's operator aborted the request; send it again."


class Writer(ABC):
    """Writes the answer to one call. `detokenize` spells a prompt that came as token ids."""

    # Whether a stream names each event after its `type`. If not, it ends with `[DONE]`.
    names_events: ClassVar[bool]
    request_id_headers: ClassVar[tuple[str, ...]] = (REQUEST_ID,)

    def __init__(
        self,
        call: Call,
        *,
        request_id: str,
        model: str,
        fingerprint: str | None = None,
        checkpoint_digest: str = "",
        detokenize: Detokenize | None = None,
    ) -> None:
        self.checkpoint_digest = checkpoint_digest
        self._call = call
        self._sampling = call.requests[0].sampling
        self._request_id = request_id
        self._model = model
        self._origin = {
            "system_fingerprint": fingerprint or None,
            "checkpoint_digest": checkpoint_digest,
        }
        self._detokenize = detokenize

    @staticmethod
    @abstractmethod
    def error_body(error: SplitserveError, request_id: str | None) -> Json: ...

    @abstractmethod
    def chunks(self, prompt: int, reply: Reply) -> list[Json]:
        """The events of a stream that one reply brings."""

    @abstractmethod
    def last_chunks(self) -> list[Json]: ...

    def error_chunks(self, error: SplitserveError) -> list[Json]:
        """The events that end a stream which has begun."""
        return [self.error_body(error, self._request_id)]

    @abstractmethod
    def whole(self, replies: Sequence[Sequence[Reply]]) -> Json:
        """The body of an answer that is not streamed, from each prompt's replies."""


def error_text(error: SplitserveError) -> str:
    """It may quote half of a surrogate pair, which JSON cannot carry."""
    return str(error).encode(errors="backslashreplace").decode()
