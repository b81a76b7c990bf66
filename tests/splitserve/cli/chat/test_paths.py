import pytest

from splitserve.cli.chat.paths import paths_in


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("a.png", ["a.png"]),
        ("my scan.pdf", ["my scan.pdf"]),
        ("my scan.pdf#page=2", ["my scan.pdf#page=2"]),
        (r"my\ scan.pdf a.png", ["my scan.pdf", "a.png"]),
        ("'my scan.pdf' \"Ann's.png\"", ["my scan.pdf", "Ann's.png"]),
        ("Ann's.png", ["Ann's.png"]),
        (r"'Ann'\''s.png'", ["Ann's.png"]),
        ("~/my scan.pdf", ["HOME/my scan.pdf"]),
        (r"'~/a.png' ~/my\ scan.pdf", ["HOME/a.png", "HOME/my scan.pdf"]),
        ("file://HOME/my%20scan.pdf#page=2", ["HOME/my scan.pdf#page=2"]),
        ("no such.png", ["no such.png"]),
        ("a.png gone.png", ["a.png", "gone.png"]),
        ("~nobody-here/a.png", ["~nobody-here/a.png"]),
    ],
)
def test_a_path_is_read_as_it_was_meant(typed, meant, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", home := str(tmp_path))
    for name in ("a.png", "my scan.pdf", "Ann's.png"):
        (tmp_path / name).touch()
    assert paths_in(typed.replace("HOME", home)) == [path.replace("HOME", home) for path in meant]
