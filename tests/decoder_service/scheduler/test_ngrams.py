import random
from itertools import islice

import numpy as np

from decoder_service.scheduler.ngrams import PLACEHOLDER, NgramIndex


def index_of(given, appended):
    index = NgramIndex(len(given) + len(appended))
    index.extend(np.array(given, np.int32))
    for token in appended:
        index.append(token)
    return index


def guessed(index, count=6):
    return [token for token, _ in islice(index.guesses(), count)]


def test_three_tokens_that_occurred_before_go_on_as_they_last_did():
    given = [1, 2, 3, 4, 5, 9, 1, 2, 3, 6, 7, 8, 9, 10, 11]
    assert guessed(index_of(given, [2, 3])) == []
    assert guessed(index_of(given, [1, 2, 3])) == [6, 7, 8, 9, 10, 11]
    assert guessed(index_of([], [*given, 1, 2, 3])) == [6, 7, 8, 9, 10, 11]


def test_a_match_is_followed_past_a_later_occurrence_and_found_again_after_a_change():
    given = [10, 11, 12, 1, 2, 3, 13, 14, 15, 16, 17, 18, 1, 2, 3, 19]
    assert guessed(index_of(given, given[:6]), 2) == [13, 14]
    assert guessed(index_of(given, [*given[:6], 99])) == []
    assert guessed(index_of(given, [*given[:6], 99, 14, 15, 16]), 2) == [17, 18]


def test_a_loop_goes_on_past_the_last_token():
    assert guessed(index_of([9], [1, 2, 1, 2, 1])) == [2, 1, 2, 1, 2, 1]


def test_guesses_end_before_a_picture_and_no_match_crosses_one():
    rows = [PLACEHOLDER] * 4
    assert guessed(index_of([1, 2, 3, 4, *rows, 5], [1, 2, 3])) == [4]
    assert guessed(index_of([*rows, 5, 6, 7, *rows], [5])) == []


def test_chances_grow_with_the_match_and_fall_when_such_matches_fail():
    passage = list(range(100, 200))
    short, long = (next(index_of(passage, passage[:n]).guesses())[1] for n in (3, 30))
    labelled = [token for number in range(30) for token in (1, 2, 3, 50 + number)]
    assert next(index_of([], [*labelled, 1, 2, 3]).guesses())[1] < short / 4 < short < long


def test_tokens_that_share_an_entry_are_no_match():
    rng, index = random.Random(0), NgramIndex(expected_tokens=4)
    for token in rng.sample(range(200_000), 2000):
        index.append(token)
        assert guessed(index) == []
