"""Who may name a path on the server's host, and which path a client names."""

from pathlib import Path

import pytest

from shared.serving import access
from shared.serving.listening import is_local
from splitserve import AsyncClient, AuthenticationError, PermissionDeniedError, UnavailableError
from splitserve.client.connection import update_request
from tests.support.edges import edges
from tests.support.encoders import asynchronous

LET_IN = UnavailableError  # by an engine that has not started


def test_only_loopback_and_unix_sockets_are_local():
    assert all(map(is_local, ["127.0.0.1", "::1", "[::1]", "unix:/run/decoder"]))
    assert not any(map(is_local, ["0.0.0.0", "::", "192.0.2.1"]))


@pytest.mark.parametrize(
    ("local", "flags", "key", "outcome"),
    [
        (True, {}, None, LET_IN),
        (False, {}, None, PermissionDeniedError),
        (False, {}, "any", PermissionDeniedError),
        (False, {"api_key": ("user",)}, None, AuthenticationError),
        (False, {"api_key": ("user",)}, "user", LET_IN),
        (True, {"api_key": ("user",), "admin_key": "admin"}, "user", PermissionDeniedError),
        (False, {"admin_key": "admin"}, None, AuthenticationError),
        (False, {"admin_key": "admin"}, "admin", LET_IN),
    ],
)
@asynchronous
async def test_beyond_loopback_an_update_needs_a_key(monkeypatch, local, flags, key, outcome):
    monkeypatch.setattr(access, "is_local", lambda host: local)
    headers = {"authorization": f"Bearer {key}"} if key else {}
    async with edges(**flags) as (_, address, http), AsyncClient(address, api_key=key) as client:
        answer = await http.post("/update_weights", json={"model": "/model"}, headers=headers)
        assert answer.status_code == outcome.http_status
        with pytest.raises(outcome, match="is starting" if outcome is LET_IN else "key"):
            await client.update_weights("/model")


def test_a_folder_here_goes_by_its_whole_path_and_a_hub_name_as_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "out").mkdir()
    for given in ("out", "./out", "~/out", Path("out"), Path("~/out"), tmp_path / "out"):
        assert update_request(given, None).model == str(tmp_path / "out")
    assert update_request(Path("owner/model"), None).model == str(tmp_path / "owner/model")
    for given in ("owner/model", "/only/there", "~/only/there", ""):
        assert update_request(given, None).model == given
