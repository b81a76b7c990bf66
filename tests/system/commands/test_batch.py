import json

import pytest
from msgspec.structs import replace
from openai.types.chat import ChatCompletion

from splitserve import AsyncClient, OverloadedError, SplitserveError, UnavailableError
from tests.support.commands import command
from tests.support.pictures import drawing, picture
from tests.support.servers import start

SAMPLED = '{"max_tokens": 4, "temperature": 1, "logprobs": true}'


@pytest.fixture
def batch(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scans").mkdir()
    return lambda *arguments: command("batch", *arguments, "--server", server.grpc_address)


def results(path):
    """The lines, less the two fields that tell when they were made."""
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    for body in (line["response"]["body"] for line in lines if not line["error"]):
        del body["created"], body["usage"]["prompt_tokens_details"]
    return lines


def write_requests(path, count, text="Hello"):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 4, "temperature": 1}
    path.write_text(
        "".join(json.dumps({"custom_id": f"q{n}", "body": body}) + "\n" for n in range(count))
    )


def test_200_pictures_killed_halfway_end_as_if_never_interrupted(batch, server, tmp_path):
    for seed in range(200):
        (tmp_path / f"scans/{seed}.png").write_bytes(picture(seed, (32, 32)))
    job = ("--prompt", "What is it?", "--body", SAMPLED, "--detail=low", "scans")
    out = tmp_path / "killed.jsonl"

    with start("batch", *job, out, "--server", server.grpc_address, "--concurrency=4") as run:
        run.wait_until(lambda: out.exists() and out.read_bytes().count(b"\n") >= 100)
        run.process.kill()
    before = out.read_bytes().split(b"\n")[:-1]
    assert len(before) < 200
    out.write_bytes(b"\n".join(before)[:-40])  # as if the kill had torn the last line

    assert batch(*job, out).status == batch(*job, "whole.jsonl").status == 0
    whole = results(tmp_path / "whole.jsonl")
    assert results(out) == whole
    assert [line["custom_id"] for line in whole] == [f"{seed}.png" for seed in range(200)]
    assert set(before[:-1]) < set(out.read_bytes().split(b"\n"))
    assert (
        len({json.dumps(line["response"]["body"]["choices"][0]["logprobs"]) for line in whole})
        == 200
    )


def test_a_bad_item_gets_an_error_line_and_the_rest_go_on(batch, tmp_path):
    drawing(0).save("scans/a.pdf", save_all=True, append_images=[drawing(1)])
    (tmp_path / "scans/b.png").write_bytes(picture(2)[:300])
    job = ("--prompt", "What is it?", "--body", '{"max_tokens": 2, "ignore_eos": true}', "scans")
    out = tmp_path / "scans/out.jsonl"

    first = batch(*job, out)
    assert "2 answered (2 cut off), 1 failed" in first.err and "b.png" in first.error
    assert [(line["custom_id"], line["response"]["status_code"]) for line in results(out)] == [
        *(("a.pdf#page=1", 200), ("a.pdf#page=2", 200), ("b.png", 400))
    ]

    written = out.read_bytes()
    assert batch(*job, out).status == 1
    assert "--prompt" in batch(*job, out, "--prompt", "Why?").error
    assert "--dpi" in batch(*job, out, "--dpi=72").error
    assert out.read_bytes() == written

    (tmp_path / "scans/b.png").write_bytes(picture(2))
    assert batch(*job, out).status == 0
    assert [line["error"] for line in results(out)] == [None] * 3


def test_a_file_of_requests_gives_openais_output(batch, tmp_path):
    write_requests(tmp_path / "in", 2)
    completion = {
        "custom_id": "c",
        "url": "/v1/completions",
        "body": {"prompt": ["a", "b"], "max_tokens": 2},
    }
    with (tmp_path / "in").open("a") as file:
        file.write(f"not JSON\n{json.dumps(completion)}\n")

    for _ in range(2):
        assert "Line 3" in batch("in", "out").error
        first, second, completed, bad = map(json.loads, (tmp_path / "out").read_text().splitlines())
    answers = [ChatCompletion.model_validate(line["response"]["body"]) for line in (first, second)]
    assert answers[0].choices[0].seed != answers[1].choices[0].seed
    assert len(completed["response"]["body"]["choices"]) == 2
    assert (bad["custom_id"], bad["error"]["code"]) == (None, "invalid_request_error")


def test_another_models_results_are_not_resumed(batch, tmp_path):
    write_requests(tmp_path / "in", 1)
    assert batch("in", "out").status == 0
    (tmp_path / "out").write_text((tmp_path / "out").read_text().replace("float32", "float16"))
    assert "another model" in batch("in", "out").error


def test_a_scan_replaced_by_another_of_the_same_size_is_noticed(batch, tmp_path):
    first, second = picture(1, format="BMP"), picture(2, format="BMP")
    assert len(first) == len(second)
    job = ("--prompt", "What is it?", "--body", SAMPLED, "--detail=low", "scans", "out")
    for scan, status in ((first, 0), (second, 1), (first, 0)):
        (tmp_path / "scans/a.bmp").write_bytes(scan)
        run = batch(*job)
        assert (run.status, "'a.bmp' has changed" in run.err) == (status, bool(status))


def test_a_larger_limit_redoes_the_cut_off_alone_and_loses_none(batch, tmp_path):
    write_requests(tmp_path / "in", 1, "Hello " * 100)
    ends = {"prompt": "a", "structured_outputs": {"choice": ["a"]}}
    with (tmp_path / "in").open("a") as file:
        file.write(json.dumps({"custom_id": "ends", "url": "/v1/completions", "body": ends}) + "\n")
    out = tmp_path / "out"

    def run(limit, name="out"):
        return batch("in", name, "--body", json.dumps({"max_tokens": limit, "temperature": 0}))

    assert "2 answered (1 cut off)" in run(3).err
    short = out.read_bytes()
    # This fits the context beside a trivial prompt, and not beside the item's.
    assert run(4000).error.startswith("error: q0: max_tokens") and out.read_bytes() == short
    assert "1 were there before" in run(6).err and run(6, "fresh").status == 0
    assert results(out)[0] == results(tmp_path / "fresh")[0]
    assert results(out)[0]["response"]["body"]["usage"]["completion_tokens"] == 6
    assert out.read_bytes().splitlines()[1] == short.splitlines()[1]

    longer = out.read_bytes()
    out.write_bytes(
        short + longer.splitlines(keepends=True)[0]
    )  # as a kill after the redo leaves it
    assert "2 were there before" in run(6).err and "2 were there before" in run(3).err
    assert sorted(out.read_bytes().splitlines()) == sorted(longer.splitlines())


def test_options_come_from_files_and_are_checked_before_the_first_item(batch, tmp_path):
    write_requests(tmp_path / "in", 2)
    (tmp_path / "body").write_text('{"max_tokens": 30}')
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    (tmp_path / "good").write_text(json.dumps(schema | {"additionalProperties": False}))
    (tmp_path / "bad").write_text('{"$ref": "#/$defs/missing"}')

    for flag in ("--schema=bad", '--body={"temperature": -1}', '--body={"max_tokens": 9999}'):
        assert "Every item would fail" in batch("in", "out", flag).error
        assert results(tmp_path / "out") == []
    assert batch("in", "out", "--schema=good", "--body=@body").status == 0
    for line in results(tmp_path / "out"):
        assert json.loads(line["response"]["body"]["choices"][0]["message"]["content"]) == {"a": 1}
    assert "--schema" in batch("in", "out", "--body=@body").error


def test_an_answer_of_other_weights_is_never_written(batch, tmp_path, monkeypatch):
    write_requests(tmp_path / "in", 4)
    generate, digests = (
        AsyncClient.generate,
        iter([None, "", "other"]),
    )  # an older server's is empty

    async def renaming(*arguments, **options):
        digest = next(digests)
        async for reply in generate(*arguments, **options):
            yield reply if digest is None else replace(reply, checkpoint_digest=digest)

    monkeypatch.setattr(AsyncClient, "generate", renaming)
    assert "'q2' with other weights" in batch("in", "out", "--concurrency=1").error
    assert [line["custom_id"] for line in results(tmp_path / "out")] == ["q0", "q1"]
    monkeypatch.setattr(AsyncClient, "generate", generate)
    assert batch("in", "out").status == 0
    assert len({line["splitserve"]["checkpoint"] for line in results(tmp_path / "out")}) == 1


def test_lines_with_tools_get_calls_which_a_second_run_repeats(batch, tmp_path):
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
    function = {"name": "pick", "parameters": schema | {"additionalProperties": False}}
    body = {"messages": [{"role": "user", "content": "Pick."}]}
    body |= {"tools": [{"type": "function", "function": function}], "parallel_tool_calls": False}
    (tmp_path / "in").write_text(json.dumps({"custom_id": "q", "body": body}))
    for out in ("first", "second"):
        assert batch("in", out, '--body={"tool_choice": "required"}').status == 0
    [line] = results(tmp_path / "first")
    assert results(tmp_path / "second") == [line]
    [choice] = line["response"]["body"]["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "pick")
    assert json.loads(call["function"]["arguments"])["n"] in (1, 2) and call["id"]


def test_an_aborted_request_is_a_failure_that_can_be_redone(batch, tmp_path, monkeypatch):
    write_requests(tmp_path / "in", 2)
    generate, aborts = AsyncClient.generate, iter([True])

    async def aborting(*arguments, **options):
        aborted = next(aborts, False)
        async for reply in generate(*arguments, **options):
            yield replace(reply, finish_reason="abort") if aborted else reply

    monkeypatch.setattr(AsyncClient, "generate", aborting)
    assert batch("in", "out", "--concurrency=1").status == 1
    first, second = results(tmp_path / "out")
    assert "aborted" in first["error"]["message"] and second["error"] is None
    assert batch("in", "out", "--retry-failed").status == 0


def refuse(monkeypatch, errors):
    """The client's next calls fail with `errors`. Those after them reach the server."""
    generate = AsyncClient.generate

    def refusing(*arguments, **options):
        if errors:
            raise errors.pop()
        return generate(*arguments, **options)

    monkeypatch.setattr(AsyncClient, "generate", refusing)


def test_a_busy_or_absent_server_fails_no_item(batch, tmp_path, monkeypatch):
    write_requests(tmp_path / "in", 3)
    errors = [OverloadedError("Full.")] * 1000
    refuse(monkeypatch, errors)
    assert "--max-wait" in batch("in", "out", "--max-wait=0.2").error
    assert results(tmp_path / "out") == [] and len(errors) > 970

    errors[:] = [OverloadedError("Full."), UnavailableError("Gone.")] * 3
    assert batch("in", "out").status == 0
    assert len(results(tmp_path / "out")) == 3 and not errors


def test_retry_failed_redoes_the_errors_alone(batch, tmp_path, monkeypatch):
    write_requests(tmp_path / "in", 3)
    assert batch("in", "clean").status == 0
    refuse(monkeypatch, [SplitserveError("A fault.")])
    assert "A fault." in batch("in", "out").error
    assert "A fault." in batch("in", "out").error
    assert "2 were there before" in batch("in", "out", "--retry-failed").err
    assert results(tmp_path / "out") == results(tmp_path / "clean")


@pytest.mark.long
def test_without_a_server_it_runs_its_own(batch, tiny, tmp_path):
    write_requests(tmp_path / "in", 3)
    assert (
        batch("in", "theirs").status == command("batch", "in", "own", "--model", tiny).status == 0
    )
    assert results(tmp_path / "own") == results(tmp_path / "theirs")
