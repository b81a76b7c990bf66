"""Gemma 4's seeded models in Triton's interpreter. `tests/gpu` runs every family on a GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.shared.ops import test_whole_model as whole
from tests.shared.ops.test_whole_model import both  # noqa: F401
from tests.support.adapters import load_encoder
from tests.support.devices import INTERPRETED
from tests.support.families import FAMILIES, seeded_checkpoint
from tests.support.pictures import drawing

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]


@pytest.mark.skipif(INTERPRETED, reason="this starts the interpreter")
def test_all_pass_in_the_interpreter():
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-m", "long", __file__],
        env=os.environ | {"TRITON_INTERPRET": "1", "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0 and "3 passed" in run.stdout, run.stdout[-6000:] + run.stderr[-2000:]


@pytest.mark.skipif(not INTERPRETED, reason="the test above runs this")
@pytest.mark.parametrize("family", ["gemma4", "gemma4-small", "gemma4_text"])
def test_decoder_and_tower_agree_with_the_reference(family, both):  # noqa: F811
    def rows(device):
        adapter = load_encoder(folder, device=device).adapter
        return adapter.compute(np.asarray(drawing(0, (36, 24))))

    folder = seeded_checkpoint(family)
    whole.test_the_decoder_gives_the_references_tokens_and_log_probabilities(folder, both)
    if FAMILIES[family]:
        whole.assert_close_but_not_the_same(*both(rows))
