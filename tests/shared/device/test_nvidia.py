"""A GPU that is there and cannot be used is not passed over in silence."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from shared.device import nvidia, resolve
from splitserve.protocol.errors import StartupError

GPU, SOUND_CARD, OTHER_GPU = ("0x10de", "0x030200"), ("0x10de", "0x040300"), ("0x1002", "0x030000")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def build(card, driver, torch_cuda):
        def library(name):
            if driver is None:
                raise OSError(f"{name}: cannot open shared object file")
            return SimpleNamespace(
                cuDriverGetVersion=lambda out: setattr(out._obj, "value", driver)
            )

        if card:
            (tmp_path / "0000:01:00.0").mkdir()
            for name, text in zip(("vendor", "class"), card, strict=True):
                (tmp_path / "0000:01:00.0" / name).write_text(f"{text}\n")
        monkeypatch.setattr(nvidia, "_PCI", tmp_path)
        monkeypatch.setattr(ctypes, "CDLL", library)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return build


@pytest.mark.parametrize(
    ("card", "driver", "torch_cuda", "words"),
    [
        (GPU, 13000, None, ["has no CUDA", "pip install"]),
        (GPU, None, "12.8", ["no NVIDIA driver", "525 or later", "--gpus all"]),
        (GPU, 12040, "13.0", ["CUDA 13.0", "stops at 12.4", "580 or later"]),
        (None, 13010, "14.0", ["stops at 13.1", "for CUDA 14"]),  # WSL shows no card
        (GPU, 12020, "12.8", ["nvidia-smi"]),  # an older minor version is not the cause
    ],
)
def test_auto_warns_once_and_cuda_fails_with_the_cause_and_the_remedy(
    machine, caplog, card, driver, torch_cuda, words
):
    machine(card, driver, torch_cuda)
    assert [resolve("auto", rank).type for rank in range(2)] == ["cpu", "cpu"]
    (warning,) = caplog.messages
    with pytest.raises(StartupError) as error:
        resolve("cuda")
    assert all(word in warning and word in str(error.value) for word in words)


@pytest.mark.parametrize(
    ("card", "name", "visible"),
    [
        (None, "auto", None),
        (SOUND_CARD, "auto", None),
        (OTHER_GPU, "auto", None),
        (GPU, "cpu", None),
        (GPU, "auto", ""),
        (GPU, "auto", "-1"),
    ],
)
def test_nothing_is_said_where_no_gpu_is_expected(
    machine, monkeypatch, caplog, card, name, visible
):
    machine(card, None, None)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert resolve(name).type == "cpu" and not caplog.messages
