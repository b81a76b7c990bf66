import asyncio
import shutil

import pytest
from safetensors.torch import load_file, save_file

from splitserve import SplitserveError
from tests.support.engines import answer, chat, running_engine


def test_logits_that_are_nan_are_the_servers_fault(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"][5, 0] = float("nan")
    save_file(weights, tmp_path / "model.safetensors")

    async def ask():
        async with running_engine(tmp_path, executor="inproc") as engine:
            await answer(engine, chat("Hello.", temperature=1.0, top_p=0.5))

    with pytest.raises(SplitserveError, match="logits are NaN") as caught:
        asyncio.run(ask())
    assert (caught.value.http_status, caught.value.grpc_status) == (500, "INTERNAL")
