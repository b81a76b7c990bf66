from contextlib import ExitStack

import pytest


@pytest.fixture(scope="session")
def scripted_engines():
    with ExitStack() as stack:
        yield {}, stack


@pytest.fixture(scope="module")
def engine_of(scripted_engines, tiny, tmp_path_factory):
    """A scripted engine for a format of calls, or with None for the tiny model as it is."""
    from tests.support.scripted_answers import scripted
    from tests.support.tool_models import tool_model

    engines, stack = scripted_engines

    def engine(form, **flags):
        if (key := (form, *flags.items())) not in engines:
            folder = form and tool_model(tiny, tmp_path_factory.mktemp(form) / "model", form)
            engines[key] = stack.enter_context(scripted(folder or tiny, **flags))
        return engines[key]

    yield engine
    for each in engines.values():  # other tests count this process's children
        each.end_helpers()
