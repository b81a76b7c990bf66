"""How a call ends: the error that its caller gets, and its line in the log."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from splitserve.protocol.errors import SplitserveError

logger = logging.getLogger(__name__)


class CallerLeftError(Exception):
    """There is nobody to answer."""

    grpc_status = "CANCELLED"


@contextmanager
def logged(call: str, request_id: str, level: int = logging.INFO) -> Iterator[None]:
    """Logs how the block ends. A fault's details stay in the log, and the caller gets its id."""
    extra = {"request_id": request_id}
    started = time.monotonic()
    outcome = "answered"
    try:
        yield
    except (asyncio.CancelledError, CallerLeftError):
        outcome = "cancelled"
        raise
    except SplitserveError as error:
        outcome = f"{error.grpc_status}: {error}"
        raise
    except Exception as fault:
        outcome = "INTERNAL"
        logger.exception("%s failed", call, extra=extra)
        raise SplitserveError(f"The server failed; its log has request {request_id}.") from fault
    finally:
        logger.log(level, "%s, %.3f s, %s", call, time.monotonic() - started, outcome, extra=extra)
