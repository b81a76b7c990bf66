"""A build that fails leaves the install with the slow reference, so it must ask little of tools."""

import platform
import subprocess
from pathlib import Path

import pytest

import shared.ops

BEFORE_AMX = "-Wa,-march=generic64+avx512bw+avx512vl+avx512dq+avx512_bf16+fma+f16c+xsave+popcnt+ibt"


@pytest.mark.long
@pytest.mark.skipif(platform.machine() != "x86_64", reason="AMX is part of x86-64")
def test_the_kernels_build_with_an_assembler_that_does_not_know_amx(tmp_path):
    def errors(source):
        command = ["gcc", "-O1", BEFORE_AMX, "-c", source]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return run.returncode and run.stderr

    assert not errors(Path(shared.ops.__file__).with_name("csrc") / "avx512bf16.c")
    (tmp_path / "control.s").write_text("tilerelease\n")
    assert "tilerelease" in errors("control.s")
