import importlib
import pkgutil

import pytest

import benchmarks


@pytest.mark.ci
@pytest.mark.parametrize("name", [each.name for each in pkgutil.iter_modules(benchmarks.__path__)])
def test_every_benchmark_imports(name):
    """Nothing else would notice a name that has moved."""
    assert importlib.import_module(f"benchmarks.{name}").__doc__
