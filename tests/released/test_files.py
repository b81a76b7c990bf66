"""Files that a release wrote still open."""

import json
import pickle
import shutil
import subprocess
import sys
from unittest import mock

import pytest

import splitserve
from shared.model.checkpoint import Checkpoint
from tests.released.test_interface import each_release
from tests.support.commands import command

pytestmark = each_release


@pytest.fixture
def batches(release, tiny, server, tmp_path, monkeypatch):
    """The release's result files, each with a function that resumes it and counts the requests.

    The tiny model's seeded bytes differ between CPUs and library versions, so the lines get this
    machine's digest of it. test_checkpoint.py holds the digest of fixed bytes to its value.
    """
    monkeypatch.chdir(shutil.copytree(release / "batch", tmp_path / "batch"))

    def prepare(name, job):
        out = tmp_path / "batch" / name
        digest = json.loads(out.read_bytes().splitlines()[0])["splitserve"]["checkpoint"]
        out.write_bytes(out.read_bytes().replace(digest.encode(), ours.encode()))

        def resume():
            real = splitserve.AsyncClient.generate
            with mock.patch("splitserve.AsyncClient.generate", autospec=True) as spy:
                spy.side_effect = real
                outcome = command("batch", *job, name, "--server", server.grpc_address)
            return outcome, spy.call_count

        return out, resume

    ours = Checkpoint(tiny).digest()
    jobs = json.loads((release / "batch/jobs.json").read_text())
    return [prepare(name, job) for name, job in jobs.items()]


def test_a_batch_resumes_with_nothing_redone(batches):
    for out, resume in batches:
        before = out.read_bytes()
        outcome, requests = resume()
        assert "--retry-failed" in outcome.error  # it has an error line, which stands too
        assert (requests, out.read_bytes()) == (0, before)


def test_a_missing_line_alone_is_redone(batches):
    for out, resume in batches:
        first, *others = out.read_bytes().splitlines(keepends=True)
        out.write_bytes(b"".join(others))
        assert resume()[1] == 1
        redone, *kept = out.read_bytes().splitlines(keepends=True)
        assert kept == others
        assert json.loads(redone)["id"] == json.loads(first)["id"]


def test_another_recipe_for_the_digests_would_not_resume(batches, monkeypatch):
    for module in ("jsonl", "folder"):
        monkeypatch.setattr(f"splitserve.tools.batch.{module}.digest", repr)
    for _, resume in batches:
        assert "name another file" in resume()[0].error


def test_pickled_records_and_errors_load(release):
    loaded = pickle.loads((release / "objects.pickle").read_bytes())
    for record, fields in loaded["records"]:
        assert tuple(getattr(record, name) for name in fields) == fields
    for error in loaded["errors"]:
        assert str(error) == "A message."
    for each in (*(record for record, _ in loaded["records"]), *loaded["errors"]):
        assert type(each) is getattr(splitserve, type(each).__name__)


def test_pickles_would_not_load_without_their_module(release, monkeypatch):
    for name in ("splitserve.records", "splitserve.protocol.records"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError):
        pickle.loads((release / "objects.pickle").read_bytes())


@pytest.mark.parametrize(
    "program",
    [
        "import splitserve.errors, splitserve.records; splitserve.errors.SplitserveError",
        "from splitserve.records import Reply; from splitserve.errors import OverloadedError",
        "import pickle, sys; pickle.load(sys.stdin.buffer)",
    ],
)
def test_the_released_modules_are_found_by_a_fresh_interpreter(release, program):
    objects = (release / "objects.pickle").read_bytes()
    subprocess.run([sys.executable, "-c", program], input=objects, check=True, timeout=120)
