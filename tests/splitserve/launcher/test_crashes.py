import pytest

from splitserve.launcher.crashes import Crashes, Reached

START, LISTENING, FILE, PIECE = Reached


def fatal_death(lives, every_s=10):
    """The number of the death that ends the server, if one does."""
    crashes = Crashes()
    fatal = (n for n, reached in enumerate(lives, 1) if crashes.note(reached, n * every_s))
    return next(fatal, None)


@pytest.mark.parametrize(
    ("lives", "fatal"),
    [
        ([START], 3),
        ([LISTENING], 5),
        ([START, LISTENING], 5),
        ([FILE], 30),
        ([LISTENING, FILE], 30),
    ],
)
def test_a_crash_loop_ends_the_server(lives, fatal):
    assert fatal_death(lives * 100) == fatal


def test_harmful_files_do_not_while_good_ones_are_encoded():
    nine_files = [FILE] * 3 * 9
    assert fatal_death([PIECE, *nine_files] * 100) is None


@pytest.mark.parametrize("reached", [LISTENING, FILE])
def test_deaths_far_apart_are_no_loop(reached):
    assert fatal_death([reached] * 100, every_s=300) is None
