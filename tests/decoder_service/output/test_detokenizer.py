from hypothesis import given, settings
from hypothesis import strategies as st

from decoder_service.output.detokenizer import Detokenizer


def stream(pieces, *stops, include_stop=False):
    detokenizer, texts = Detokenizer(stops, include_stop), []
    for piece in pieces:
        texts.append(detokenizer.push(piece))
        if detokenizer.stopped_at is not None:
            return texts
    return [*texts, detokenizer.flush()]


def test_a_character_is_held_until_it_is_whole():
    assert stream([bytes([byte]) for byte in "a🐈".encode()]) == ["a", "", "", "", "🐈", ""]


def test_an_answer_that_ends_inside_a_character_ends_in_a_replacement():
    assert stream([b"a\xf0\x9f"]) == ["a", "\ufffd"]


def test_a_stop_string_split_across_tokens_is_never_partly_streamed():
    assert stream([b"one E", b"N", b"D two"], "END") == ["one ", "", ""]


def test_text_that_only_looked_like_a_stop_string_is_let_go():
    assert stream([b"one E", b"N", b"T", b"EN"], "END") == ["one ", "", "ENT", "", "EN"]


def test_a_stop_string_that_comes_too_early_is_text():
    detokenizer = Detokenizer(("END",))
    assert detokenizer.push(b"a END", may_stop=False) == "a END"
    assert (detokenizer.push(b"b END"), detokenizer.stopped_at) == ("b ", "END")


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    text=st.text("abé", max_size=12),
    stops=st.lists(st.text("abé", min_size=1, max_size=4), max_size=3),
    size=st.integers(1, 5),
    include_stop=st.booleans(),
)
def test_the_text_ends_at_the_first_complete_stop_however_it_is_cut(
    text, stops, size, include_stop
):
    expected = text
    for end in range(1, len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if include_stop else end - max(lengths)]
            break
    data = text.encode()
    pieces = [data[start : start + size] for start in range(0, len(data), size)]
    assert "".join(stream(pieces, *stops, include_stop=include_stop)) == expected
