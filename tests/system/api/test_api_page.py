"""docs/api.md stays true: its examples run, and its lists are the code's."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import splitserve
from splitserve.protocol.openai_format.messages import HARMLESS_IN_MESSAGES, NEUTRAL_IN_MESSAGES
from splitserve.protocol.openai_format.requests import HARMLESS, NEUTRAL
from tests.support.pictures import picture

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/api.md").read_text()
RUNNERS = {"python": [sys.executable, "-c"], "js": ["node", "-e"], "sh": ["bash", "-ec"]}
EXAMPLES = re.findall(r"^```(python|js|sh)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    ("language", "code"), EXAMPLES, ids=[f"{n}-{kind}" for n, (kind, _) in enumerate(EXAMPLES)]
)
def test_an_example_prints_an_answer(language, code, server, tmp_path, request):
    env = dict(os.environ)
    if language == "js":
        env["NODE_PATH"] = str(request.getfixturevalue("node_project") / "node_modules")
    if language == "sh" and shutil.which(program := code.split()[0]) is None:
        pytest.skip(f"{program} is not installed")
    (tmp_path / "photo.jpg").write_bytes(picture(1, format="JPEG"))
    (tmp_path / "proto").symlink_to(ROOT / "proto")
    code = code.replace("http://127.0.0.1:8000", server.http_url)
    code = code.replace("127.0.0.1:50051", server.grpc_address)

    ran = subprocess.run([*RUNNERS[language], code], cwd=tmp_path, env=env, capture_output=True)

    assert ran.returncode == 0, ran.stderr.decode()
    assert ran.stdout.strip()


def test_the_page_lists_every_export_option_and_tolerated_field():
    names = [*splitserve.__all__, *splitserve.Sampling.__struct_fields__, *HARMLESS, *NEUTRAL]
    names += [*HARMLESS_IN_MESSAGES, *NEUTRAL_IN_MESSAGES]
    assert [name for name in names if not re.search(rf"`{name}\b", PAGE)] == []
