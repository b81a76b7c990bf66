"""Builds the C kernels. Everything else about the package is in pyproject.toml."""

import os
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("shared/ops/csrc")
DIGEST = runpy.run_path("shared/ops/library.py")["source_digest"](SOURCE)

# A plain shared library, loaded with ctypes. Without a compiler the install goes on without it.
kernels = Extension(
    "shared.ops._kernels",
    sources=sorted(path.as_posix() for path in SOURCE.glob("*.c")),
    depends=sorted(path.as_posix() for path in SOURCE.glob("*.h")),
    define_macros=[("SOURCE_DIGEST", f'"{DIGEST}"')],
    extra_compile_args=[
        "-std=gnu11",
        "-O2",
        "-g0",  # no build path in the file
        "-ffp-contract=off",  # exactness rests on these two, whatever CFLAGS says
        "-fno-fast-math",
        "-fno-math-errno",
        "-fno-wrapv",
        "-fvisibility=hidden",
        "-pthread",
    ],
    extra_link_args=["-pthread"],
    libraries=["m"],
    optional=True,
    py_limited_api=True,
)


class ParallelBuild(build_ext):
    """Compiles the files side by side. `--parallel` does so only for whole extensions."""

    def build_extensions(self) -> None:
        in_turn = self.compiler.compile

        def side_by_side(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: in_turn([source], **options)[0], sources))

        self.compiler.compile = side_by_side
        super().build_extensions()


setup(
    ext_modules=[kernels],
    cmdclass={"build_ext": ParallelBuild},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
