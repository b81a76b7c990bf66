"""`splitserve batch`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from splitserve.cli.ask import DetailOption, Dpi
from splitserve.cli.progress import Progress, note
from splitserve.cli.target import (
    ApiKey,
    CaFile,
    Model,
    Server,
    Target,
    Tls,
    own_server,
    running,
    with_server_flags,
)
from splitserve.protocol.errors import InvalidRequestError, SplitserveError
from splitserve.protocol.file_formats import DEFAULT_DPI
from splitserve.protocol.records import Detail, ModelInfo

if TYPE_CHECKING:
    from splitserve.tools.batch.items import Source
    from splitserve.tools.batch.results import Result, ResultFile


@with_server_flags
def batch(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="IN",
            help="Requests in OpenAI's batch format; with --prompt, a folder or a PDF.",
        ),
    ],
    out: Annotated[
        Path, typer.Argument(metavar="OUT", help="The results, as JSONL. Run again to resume.")
    ],
    prompt: Annotated[
        str | None, typer.Option(help="The question for every file and page.")
    ] = None,
    body: Annotated[
        str,
        typer.Option(metavar="JSON", help='Request options, as {"max_tokens": 200} or as @FILE.'),
    ] = "{}",
    schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSON Schema that every answer follows.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=4096, help="Requests at once.")] = 16,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Redo the items that have an error line.")
    ] = False,
    max_wait: Annotated[
        float, typer.Option(min=0, help="Seconds to keep trying a server that answers nothing.")
    ] = 600,
    detail: DetailOption = "auto",
    dpi: Dpi = DEFAULT_DPI,
    model: Model = None,
    server: Server = None,
    api_key: ApiKey = None,
    tls: Tls = False,
    ca_file: CaFile = None,
    **flags: Any,
) -> None:
    """Work through a file of requests or a folder of media."""
    from splitserve.tools.batch import resume
    from splitserve.tools.batch.folder import MediaFolder
    from splitserve.tools.batch.options import read_options
    from splitserve.tools.batch.results import ResultFile

    target = Target(server, api_key, tls, ca_file)
    settings = own_server(target, model, flags)
    source = _open_source(path, out, prompt, read_options(body, schema), dpi, detail)
    with ResultFile(out) as results:
        with Progress(f"Comparing {path} with {out}"):
            standing = resume.standing(results, source, retry_failed=retry_failed)
        redone = resume.to_lengthen(standing, source)
        with running(target, settings) as target:
            info = target.model_info(model)
            resume.check_model(results, info)
            if isinstance(source, MediaFolder):
                _note_skipped(source.keep(info.media_kinds), "of a kind the model does not take")
            if any(result.origin.fingerprint != info.fingerprint for result in standing):
                note(
                    "The build or the hardware has changed, so last digits may differ from before."
                )
            results.rewrite(standing)
            _work(target, info, source, results, redone, concurrency, max_wait)
        failed = sum(result.failed for result in results.results)
        error = results.first_error() if failed else None
        place = {item.custom_id: index for index, item in enumerate(source.items)}
        place.pop(None, None)  # lines with no id go last
        final = resume.one_for_each_item(results.results)
        results.rewrite(sorted(final, key=lambda r: place.get(r.custom_id, math.inf)))

    answered, cut_off = sum(not r.failed for r in final), sum(r.cut_off for r in final)
    note(
        f"{answered} answered ({cut_off} cut off), {failed} failed, in {out}. "
        f"{len(standing) - len(redone)} were there before."
    )
    if error:
        raise SplitserveError(f"{error} (--retry-failed redoes the failed.)")


def _open_source(
    path: Path, out: Path, prompt: str | None, options: dict[str, Any], dpi: int, detail: Detail
) -> "Source":
    from splitserve.tools.batch.folder import MediaFolder
    from splitserve.tools.batch.jsonl import RequestFile

    if path.is_dir() and prompt is None:
        raise InvalidRequestError(f"{path} is a folder; give the question with --prompt.")
    if path.exists() and not (path.is_dir() or path.is_file()):
        raise InvalidRequestError(f"{path} is read twice, so it must be a file; save it first.")
    if prompt is None and (dpi, detail) != (DEFAULT_DPI, "auto"):
        raise InvalidRequestError("--dpi and --detail go with --prompt; a request sets its own.")
    with Progress(f"Reading {path}"):
        if prompt is None:
            return RequestFile(path, options)
        folder = MediaFolder(path, prompt, options, dpi=dpi, detail=detail, out=out)
    _note_skipped(folder.skipped, "no picture, PDF, video or audio")
    return folder


def _note_skipped(names: list[str], reason: str) -> None:
    if names:
        note(f"Skipped as {reason}: {len(names)}, first {names[0]}.")


def _work(
    target: Target,
    info: ModelInfo,
    source: "Source",
    out: "ResultFile",
    redone: set[str | None],
    concurrency: int,
    max_wait: float,
) -> None:
    import asyncio

    from splitserve.tools.batch.runner import Runner

    finished = {result.custom_id for result in out.results} - redone
    done = sum(item.custom_id in finished for item in source.items)
    failed = sum(result.failed for result in out.results)
    options_proven = failed < len(out.results) and not redone  # by the answers that they gave

    def on_result(result: "Result") -> None:
        nonlocal done, failed
        done += 1
        failed += result.failed
        progress.update(f"Answering, {failed} failed" if failed else "Answering", advance=1)

    def on_retry(error: SplitserveError) -> None:
        target.check_running()
        progress.update(f"Waiting for the server: {error}")

    async def run() -> None:
        async with target.async_client() as client:
            runner = Runner(client, info, source, out, concurrency, max_wait, on_result, on_retry)
            if not options_proven:
                await runner.check_options()
            await runner.run(finished)

    try:
        with Progress("Answering", total=len(source.items), done=done) as progress:
            asyncio.run(run())
    except (KeyboardInterrupt, SystemExit):
        note(f"Stopped at {done} of {len(source.items)}; run the same command to go on.")
        raise
