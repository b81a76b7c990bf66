"""docs/api.md stays true: its examples run, and its lists are the code's."""

import re
import shutil

import pytest

import splitserve
from splitserve.protocol.openai_format.messages import HARMLESS_IN_MESSAGES, NEUTRAL_IN_MESSAGES
from splitserve.protocol.openai_format.requests import HARMLESS, NEUTRAL
from tests.support.examples import ROOT, examples, page, run_example

PAGE = page("api.md")
EXAMPLES = examples(PAGE)


@pytest.mark.parametrize(
    ("language", "code"), EXAMPLES, ids=[f"{n}-{kind}" for n, (kind, _) in enumerate(EXAMPLES)]
)
def test_an_example_prints_an_answer(language, code, server, tmp_path, request):
    env = {}
    if language == "js":
        env["NODE_PATH"] = str(request.getfixturevalue("node_project") / "node_modules")
    if language == "sh" and shutil.which(program := code.split()[0]) is None:
        pytest.skip(f"{program} is not installed")
    (tmp_path / "proto").symlink_to(ROOT / "proto")
    assert run_example(language, code, server, tmp_path, env).strip()


def test_the_page_lists_every_export_option_and_tolerated_field():
    names = [*splitserve.__all__, *splitserve.Sampling.__struct_fields__, *HARMLESS, *NEUTRAL]
    names += [*HARMLESS_IN_MESSAGES, *NEUTRAL_IN_MESSAGES]
    assert [name for name in names if not re.search(rf"`{name}\b", PAGE)] == []
