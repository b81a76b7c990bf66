import pytest

from benchmarks.speculation import COPY, PASSAGE, SameAnswers
from splitserve.tools.bench.endpoint import BenchError


def test_no_figure_rests_on_answers_that_differ():
    workload = SameAnswers("batch", ["One?", "Two?"], 8)
    workload.check(["One.", "Two."])
    workload.check(["One.", "Two."])
    with pytest.raises(BenchError, match="differ: 'Two!' after"):
        workload.check(["One.", "Two!"])


def test_a_copy_may_have_a_few_words_of_its_own():
    SameAnswers("single", [COPY], 256, PASSAGE).check([f"Here it is: {PASSAGE}"])


@pytest.mark.parametrize("answer", [PASSAGE[:600], PASSAGE * 2, "The ferry " * 80, ""])
def test_a_part_of_the_passage_or_a_loop_is_no_copy(answer):
    with pytest.raises(BenchError, match="did not copy"):
        SameAnswers("single", [COPY], 256, PASSAGE).check([answer])
