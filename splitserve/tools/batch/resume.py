"""Decides which earlier results stand, and refuses to mix the answers of different jobs."""

import math
from collections.abc import Iterable

from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.records import ModelInfo
from splitserve.tools.batch.items import BatchItem, Source
from splitserve.tools.batch.results import VERSION, Origin, Result, ResultFile


def origin_of(item: BatchItem, source: Source, model: ModelInfo) -> Origin:
    return Origin(
        version=VERSION,
        job=source.job,
        input=item.digest,
        model=model.names[0],
        checkpoint=model.checkpoint_digest,
        dtype=model.dtype,
        fingerprint=model.fingerprint,
        quantization=model.quantization or None,
        max_tokens=item.max_tokens,
    )


def standing(out: ResultFile, source: Source, *, retry_failed: bool) -> list[Result]:
    """Every answer stands. An error stands while its input is there and is the same."""
    items = {item.custom_id: item for item in source.items if item.custom_id}
    results = []
    for result in one_for_each_item(out.results):
        origin, item = result.origin, items.get(result.custom_id or "")
        same_job = origin.job == (source.job_v1 if origin.version == 1 else source.job)
        if result.failed:
            if retry_failed or not (same_job and item and _same_request(origin, item, source)):
                continue
        elif not same_job:
            raise InvalidRequestError(
                f"{out.name} was written with another --prompt, --body, --schema, --dpi or "
                "--detail; give the same again, or name another file."
            )
        elif item and not _same_input(origin, item, source):
            raise InvalidRequestError(
                f"{result.custom_id!r} has changed since its answer was written to {out.name}; "
                "delete that line to redo it, or name another file."
            )
        results.append(result)
    return results


def to_lengthen(results: Iterable[Result], source: Source) -> set[str | None]:
    """The items that were cut off by a smaller `max_tokens` than they have now."""
    limits = {item.custom_id: item.max_tokens or math.inf for item in source.items}
    return {
        result.custom_id
        for result in results
        if result.cut_off
        and (result.origin.max_tokens or math.inf) < limits.get(result.custom_id, 0)
    }


def one_for_each_item(results: list[Result]) -> list[Result]:
    """An item's last answer replaces its other lines. A redo that failed replaces nothing."""
    answers = {result.custom_id: result for result in results if not result.failed}
    return [result for result in results if answers.get(result.custom_id, result) is result]


def check_model(out: ResultFile, model: ModelInfo) -> None:
    served = model.checkpoint_digest, model.dtype, model.quantization or None
    for result in out.results:
        origin = result.origin
        if not result.failed and (origin.checkpoint, origin.dtype, origin.quantization) != served:
            raise InvalidRequestError(
                f"{result.custom_id!r} in {out.name} was answered by another model, {origin.model} "
                f"in {origin.quantization or origin.dtype} with the weights "
                f"{origin.checkpoint[:8]}; use that one, or name another file."
            )


def _same_input(origin: Origin, item: BatchItem, source: Source) -> bool:
    return origin.input == (item.digest_v1 if origin.version == 1 else source.digest_of(item))


def _same_request(origin: Origin, item: BatchItem, source: Source) -> bool:
    same_limit = origin.version == 1 or origin.max_tokens == item.max_tokens  # 1 digests it
    return same_limit and _same_input(origin, item, source)
