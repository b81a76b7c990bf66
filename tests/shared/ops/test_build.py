"""A build that fails leaves the install with the slow reference, so it must ask little of tools."""

import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import shared.ops

SOURCE = Path(shared.ops.__file__).with_name("csrc")
BEFORE_AMX = (
    "-Wa,-march=generic64+avx512bw+avx512vl+avx512dq+avx512_bf16+avx512_vnni"
    "+fma+f16c+xsave+popcnt+ibt"
)

# Dot products among as many registers as the compiler has, and a loop that it vectorises.
DOTS = """
#include "vector.h"
#include "extensions.h"
#include "dots.h"

#define EACH UNROLLED(i, 14) UNROLLED(j, 2)

void dots(ints (*p)[2]) {
    ints v[14][2];
    EACH v[i][j] = p[i][j];
    EACH v[i][j] = add_dots(NATIVE_DOTS, v[i][j], v[13 - i][0], v[(i + 5) % 14][1]);
    EACH p[i][j] = v[i][j];
}

void twice(int *restrict to, const int *from, long count) {
    for (long i = 0; i < count; i++) to[i] = 2 * from[i];
}
"""

pytestmark = pytest.mark.long


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AMX is part of x86-64")
@pytest.mark.parametrize("backend", ["avx512bf16", "avx2"])
def test_the_kernels_build_with_an_assembler_from_before_amx_and_avx_vnni(tmp_path, backend):
    def errors(source):
        command = ["gcc", "-O1", BEFORE_AMX, "-c", source]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return run.returncode and run.stderr

    assert not errors(SOURCE / f"{backend}.c")
    (tmp_path / "control.s").write_text("tilerelease\n{vex} vpdpbusd %ymm0, %ymm1, %ymm2\n")
    assert errors("control.s").count("Error") == 2


@pytest.mark.parametrize(
    ("tools", "flags", "name", "order"),
    [
        ("x86_64-linux-gnu-", "-DLANES=8 -march=skylake-avx512", "{vex} vpdpbusd", -1),
        ("aarch64-linux-gnu-", "-DLANES=4 -march=armv8.4-a+sve -include arm_neon.h", "sdot", 1),
    ],
    ids=["avx-vnni", "neon-dot"],
)
def test_a_dot_product_in_numbers_has_its_registers_under_wider_cflags(
    tmp_path, tools, flags, name, order
):
    if not shutil.which(f"{tools}gcc"):
        pytest.skip(f"needs {tools}gcc")
    (tmp_path / "dots.c").write_text(DOTS)
    options = "-O3", *flags.split(), "-I", SOURCE, "-save-temps"
    subprocess.run([f"{tools}gcc", *options, "-c", "dots.c"], cwd=tmp_path, check=True)
    asked = re.findall(r"\.ifc %?(\w+),", (tmp_path / "dots.s").read_text())
    listing = subprocess.check_output([f"{tools}objdump", "-d", tmp_path / "dots.o"], text=True)
    lines = [line.partition(name)[2] for line in listing.splitlines()]
    assert [each for line in lines for each in re.findall(r"(?:ymm|v)\d+", line)[::order]] == asked
    assert len(set(asked)) > 8
