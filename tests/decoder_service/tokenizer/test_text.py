import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from decoder_service.tokenizer.text import TextTokenizer, load_tokenizer
from shared.model.checkpoint import Checkpoint
from tests.support.engines import REAL_MODEL

FRAGMENTS = ["<image>", "<end_of_utterance>", "<end_of", "_utterance>", "<", " ", "\n", "12", "é🐈"]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4), max_size=8).map("".join)
seeded = settings(derandomize=True, max_examples=200, deadline=None)


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(Checkpoint.resolve(REAL_MODEL).folder)


@pytest.fixture(scope="module")
def vocabulary(tokenizer):
    return TextTokenizer(tokenizer)


@seeded
@given(texts)
def test_a_template_s_text_gets_the_ids_that_transformers_gives(tokenizer, vocabulary, text):
    assert vocabulary.encode(text) == tokenizer.encode(text, add_special_tokens=False)


@seeded
@given(st.lists(texts, max_size=3))
def test_a_user_s_text_stays_text_even_across_parts(tokenizer, vocabulary, parts):
    rendered = "User: " + "".join(map(vocabulary.escape, parts)) + "<end_of_utterance>"
    as_text = tokenizer.encode("User: " + "".join(parts), split_special_tokens=True)
    assert vocabulary.encode(rendered) == [*as_text, vocabulary.control_id("<end_of_utterance>")]


def test_without_escaping_a_typed_control_token_would_count(vocabulary):
    assert vocabulary.encode("<image>") == [vocabulary.control_id("<image>")]
    assert len(vocabulary.encode(vocabulary.escape("<image>"))) > 1


def test_every_token_s_bytes_decode_as_in_transformers(tokenizer, vocabulary):
    tokens = [[token] for token in range(len(tokenizer))]
    assert list(map(vocabulary.decode, tokens)) == tokenizer.backend_tokenizer.decode_batch(
        tokens, skip_special_tokens=False
    )


def test_a_sentencepiece_tokenizer_adds_its_space_only_at_the_start_of_the_prompt():
    pieces = ["▁", "a", "▁a", "<0xC3>", "<0xA9>"]
    backend = Tokenizer(
        models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    backend.add_special_tokens([AddedToken("<s>"), AddedToken("<t>", rstrip=True)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    vocabulary = TextTokenizer(tokenizer)

    text = "a<s>a<t>  aé"
    assert vocabulary.encode(text) == tokenizer.encode(text) == [2, 5, 1, 6, 1, 3, 4]
    assert vocabulary.decode([2, 3, 4]) == " aé"
