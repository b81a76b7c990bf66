"""Paths as people type them, or as a terminal writes those of files that are dragged onto it."""

import os
import shlex
from urllib.parse import urlsplit


def paths_in(text: str) -> list[str]:
    """One path as it stands, spaces and all, or else several as a shell would read them."""
    whole = _expanded(text)
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters = True, ""
    if os.name == "nt":
        words.escape = ""  # it parts folders there
    try:
        several = [_expanded(word) for word in words]
    except ValueError:  # a lone apostrophe is part of a name
        return [whole]
    if _exists(whole) or (len(several) > 1 and not any(map(_exists, several))):
        return [whole]
    return several


def _expanded(word: str) -> str:
    if word.startswith("file:/"):
        from urllib.request import url2pathname

        return url2pathname(urlsplit(word, allow_fragments=False).path)
    return os.path.expanduser(word)  # noqa: PTH111, since pathlib raises for an unknown user


def _exists(path: str) -> bool:
    return any(map(os.path.exists, (path, path.rpartition("#page=")[0])))
