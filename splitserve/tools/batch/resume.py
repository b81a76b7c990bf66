"""Decides which earlier results stand, and refuses to mix the answers of different jobs."""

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
    )


def standing(out: ResultFile, source: Source, *, retry_failed: bool) -> list[Result]:
    """Every answer stands. An error stands while its input is there and is the same."""
    digests = {item.custom_id: item.digest for item in source.items if item.custom_id}
    results = []
    for result in out.results:
        digest = digests.get(result.custom_id or "")
        if result.failed:
            if retry_failed or (result.origin.job, result.origin.input) != (source.job, digest):
                continue
        elif result.origin.job != source.job:
            raise InvalidRequestError(
                f"{out.name} was written with another --prompt, --body or --dpi; "
                "give the same again, or name another file."
            )
        elif digest not in (None, result.origin.input):
            raise InvalidRequestError(
                f"{result.custom_id!r} has changed since its answer was written to {out.name}; "
                "delete that line to redo it, or name another file."
            )
        results.append(result)
    return results


def check_model(out: ResultFile, model: ModelInfo) -> None:
    for origin in (result.origin for result in out.results if not result.failed):
        if (origin.checkpoint, origin.dtype) != (model.checkpoint_digest, model.dtype):
            raise InvalidRequestError(
                f"{out.name} was written by another model, {origin.model} in {origin.dtype} with "
                f"the weights {origin.checkpoint[:8]}; use that one, or name another file."
            )
