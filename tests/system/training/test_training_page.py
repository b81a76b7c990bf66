"""The examples of docs/training.md, and the program that it points to."""

import ast
import re
import subprocess
import sys

import pytest

from splitserve.settings import DEFAULT_MODEL
from tests.support.examples import ROOT, examples, page, run_example
from tests.support.servers import environment

FROM_PYTHON, RESCORING = examples(page("training.md"))


@pytest.mark.ci
def test_an_llm_prints_four_answers_to_each_question(tiny, server, tmp_path):
    language, code = FROM_PYTHON
    printed = run_example(language, code.replace(DEFAULT_MODEL, str(tiny)), server, tmp_path)
    assert [len(ast.literal_eval(line)) for line in printed.splitlines()] == [4, 4]


def test_rescoring_prints_the_score_of_each_rollout(server, tmp_path):
    scores = ast.literal_eval(run_example(*RESCORING, server, tmp_path))
    assert len(set(scores)) == 4 and max(scores) < 0


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_policy_gradient_raises_the_reward_with_no_gap_in_log_probabilities():
    command = [sys.executable, ROOT / "examples/policy_gradient.py"]
    printed = subprocess.check_output(command, env=environment(), text=True)
    print(printed)
    rewards, gaps = zip(*re.findall(r"reward (\S+), largest gap (\S+)", printed), strict=True)
    assert float(rewards[-1]) > float(rewards[0]) + 0.2
    assert set(gaps) == {"0"}
