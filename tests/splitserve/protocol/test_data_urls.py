import base64
import random
from urllib.parse import quote

import pytest

from splitserve import InvalidRequestError
from splitserve.protocol import data_urls
from splitserve.protocol.data_urls import decode_data_url

SPELLINGS = {
    "plain": lambda data: "data:image/png;base64," + base64.b64encode(data).decode(),
    "wrapped": lambda data: " DATA:a/b;x=y;BASE64," + base64.encodebytes(data).decode(),
    "url-safe": lambda data: "data:;base64," + base64.urlsafe_b64encode(data).decode().strip("="),
    "escaped": lambda data: "data:;base64," + quote(base64.encodebytes(data), safe=""),
    "no base64": lambda data: "data:image/png," + quote(data),
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize("characters", [3, 4, 5, 7, 2**18])
def test_each_spelling_gives_the_bytes_wherever_the_slices_fall(spell, characters, monkeypatch):
    monkeypatch.setattr(data_urls, "_SLICE", characters)
    for size in range(70):
        data = random.Random(size).randbytes(size)
        assert decode_data_url(spell(data), "url") == data


@pytest.mark.parametrize("tail", ["", ",QUJD*", ",QUJDR", ",QQ==QUJD", ",QQ=Q", ",=QUJD", ",QUJé"])
def test_a_damaged_url_is_refused_and_never_read_in_part(tail):
    with pytest.raises(InvalidRequestError, match="The URL"):
        decode_data_url("data:image/png;base64" + tail, "The URL")
