"""Keeps a server busy with many requests, and collects their answers in order."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import count
from typing import NamedTuple

from splitserve.client.blocking import Client
from splitserve.protocol.errors import InvalidRequestError, OverloadedError, SplitserveError
from splitserve.protocol.records import Reply, Request, join_replies

Outcome = list[Reply] | SplitserveError  # a whole reply for each choice, or why there is none


class _Attempt(NamedTuple):
    place: int
    request: Request
    alone: bool = False  # so if the queue is full, our other requests are not the cause


def generate_all(
    client: Client,
    requests: Iterable[Request],
    concurrency: int,
    on_outcome: Callable[[], object],
) -> list[Outcome]:
    """Takes each request when there is room for it. It closes `client`, to cancel what is open."""
    fresh = map(_Attempt, count(), requests)
    refused: deque[_Attempt] = deque()
    running: dict[Future[Outcome], _Attempt] = {}
    outcomes: dict[int, Outcome] = {}
    window = concurrency
    with ThreadPoolExecutor(concurrency, "generate") as threads, client:
        while True:
            while len(running) < window and (
                attempt := refused.popleft() if refused else next(fresh, None)
            ):
                future = threads.submit(_answer, client, attempt.request)
                running[future] = attempt._replace(alone=window == 1)
            if not running:
                return [outcomes[index] for index in range(len(outcomes))]
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                attempt, outcome = running.pop(future), future.result()
                if isinstance(outcome, OverloadedError) and not attempt.alone:
                    refused.append(attempt)
                    window = max(len(running), 1)
                else:
                    outcomes[attempt.place] = outcome
                    window = min(window + 1, concurrency)
                    on_outcome()


def _answer(client: Client, request: Request) -> Outcome:
    if not isinstance(request, Request):
        return InvalidRequestError(f"Expected a Request, got {type(request).__name__}.")
    try:
        return join_replies(client.generate(request))
    except SplitserveError as error:
        return error
