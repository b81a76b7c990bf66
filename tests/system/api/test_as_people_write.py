import base64

import PIL.Image
import pytest

from tests.support.calls import CHAT, bits, chat_body, image_part, refusal, user
from tests.support.pictures import drawing, picture, saved


def tokens(http, *messages):
    return http.post("/tokenize", json={"messages": messages}).json()["tokens"]


def control(http, text):
    [token] = http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    return token


def test_every_spelling_of_a_data_url_is_the_same_picture(http):
    data = picture(1)
    urls = [
        "data:image/jpeg;name=a.png;charset=utf-8;base64," + base64.b64encode(data).decode(),
        "data:;base64," + base64.encodebytes(data).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + base64.urlsafe_b64encode(data).decode().rstrip("="),
    ]
    plain = bits(http, chat_body(data, "What?"))
    assert [bits(http, chat_body(image_part(url), "What?")) for url in urls] == [plain] * 3
    assert bits(http, chat_body(picture(2), "What?")) != plain


@pytest.mark.parametrize("typed", ["<image>", "<end_of_utterance>", "<fake_token_around_image>"])
def test_a_control_token_typed_in_a_message_stays_text(http, typed):
    token = control(http, typed)
    plain, written = tokens(http, user(picture(1), "a")), tokens(http, user(picture(1), typed))
    assert written.count(token) == plain.count(token) > 0
    assert len(written) > len(plain) + 1
    assert bits(http, chat_body(picture(1), typed))


def test_the_same_picture_twice_is_the_same_as_two_files_of_it(http):
    png, bmp = picture(1), picture(1, format="BMP")
    assert bits(http, chat_body(png, png, "?")) == bits(http, chat_body(png, bmp, "?"))
    assert bits(http, chat_body(png, png, "?")) != bits(http, chat_body(png, picture(2), "?"))


def test_an_icon_and_a_jpeg_with_no_end_marker_are_their_pictures(http):
    def answer(data):
        return bits(http, chat_body(data, "What?"))

    square, jpeg = drawing(1, (64, 64)), picture(1, format="JPEG")
    assert answer(saved(square, "ICO")) == answer(saved(square))
    assert answer(jpeg[:-2]) == answer(jpeg) != answer(saved(square))


def test_a_format_that_is_not_read_is_refused_by_its_name(http):
    assert "SVG" in refusal(http.post(CHAT, json=chat_body(b"<svg/>", "What?")))


def test_a_picture_in_an_earlier_turn_counts(http):
    def answer(seed):
        reply = {"role": "assistant", "content": "A cat.", "refusal": None, "annotations": []}
        return bits(http, chat_body(messages=[user(picture(seed), "What?"), reply, user("Sure?")]))

    assert answer(1) == answer(1) != answer(2)


def test_a_system_message_counts_under_both_its_names(http):
    def answer(role):
        return bits(http, chat_body(messages=[{"role": role, "content": "Be brief."}, user("Hi")]))

    assert answer("system") == answer("developer") != bits(http, chat_body("Hi"))


def test_content_is_the_same_as_a_string_and_as_a_list(http):
    as_string = bits(http, chat_body(messages=[{"role": "user", "content": "Hello"}]))
    assert as_string == bits(http, chat_body("Hello")) != bits(http, chat_body("Hello!"))


def test_empty_text_is_answered_and_adds_nothing(http):
    assert bits(http, chat_body(picture(1), "")) == bits(http, chat_body(picture(1)))
    empty = [bits(http, chat_body(messages=[{"role": "user", "content": c}])) for c in ("", [])]
    assert empty[0] == empty[1] != bits(http, chat_body(picture(1)))


def test_the_same_pixel_bytes_in_two_shapes_are_two_pictures(http):
    wide = drawing(1, (96, 64))
    first, second = saved(wide), saved(PIL.Image.frombytes("RGB", (64, 96), wide.tobytes()))
    assert bits(http, chat_body(first, second)) != bits(http, chat_body(first, first))
    assert bits(http, chat_body(second)) == bits(http, chat_body(second, cache_salt="apart"))


def test_low_detail_takes_fewer_tokens_and_high_is_the_default(http):
    low, high = (tokens(http, user(image_part(picture(1), detail=d))) for d in ("low", "high"))
    assert high == tokens(http, user(picture(1)))
    assert len(low) < len(high)
