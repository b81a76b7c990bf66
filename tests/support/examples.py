"""Runs the examples of a page of the docs, as a reader would, against a test's server."""

import re
import subprocess
import sys
from pathlib import Path

from tests.support.documents import report
from tests.support.pictures import picture
from tests.support.servers import environment

ROOT = Path(__file__).parents[2]
RUNNERS = {"python": [sys.executable, "-c"], "js": ["node", "-e"], "sh": ["bash", "-ec"]}


def page(name):
    return (ROOT / "docs" / name).read_text()


def examples(text):
    """The language and the code of each."""
    return re.findall(r"^```(python|js|sh)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run_example(language, code, server, folder, env=None):
    """What it prints, in a folder that has the files which examples name."""
    (folder / "photo.jpg").write_bytes(picture(1, format="JPEG"))
    (folder / "report.pdf").write_bytes(report(2))
    code = code.replace("http://127.0.0.1:8000", server.http_url)
    code = code.replace("127.0.0.1:50051", server.grpc_address)
    command = [*RUNNERS[language], code]
    ran = subprocess.run(command, cwd=folder, env=environment(env), capture_output=True)
    assert ran.returncode == 0, ran.stderr.decode()
    return ran.stdout.decode(errors="replace")
