import importlib

from shared.model import fingerprint as module
from shared.model.fingerprint import fingerprint


def test_it_depends_on_each_part_and_on_where_they_divide():
    assert fingerprint("ab", "c") == fingerprint("ab", "c")
    assert len({fingerprint("ab", "c"), fingerprint("a", "bc"), fingerprint("ab", "d")}) == 3


def test_it_depends_on_the_source_and_the_libraries(tmp_path, monkeypatch):
    package = tmp_path / "a_service"
    package.mkdir()
    (package / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()
    monkeypatch.setattr(module, "_PACKAGES", ("a_service",))
    monkeypatch.setattr(module, "_build", module._build.__wrapped__)
    first = fingerprint()
    (package / "notes.pyc").write_text("not source")
    assert fingerprint() == first
    (package / "kernel.c").write_text("int x;")
    second = fingerprint()
    monkeypatch.setattr(module, "version", lambda library: "99")
    assert len({first, second, fingerprint()}) == 3
