"""One adapter for each model family, chosen by the config's `model_type`."""

from importlib import import_module
from typing import Any

from encoder_service.families.adapter import Adapter, Setup
from shared.model.quantization.scheme import check_scheme
from splitserve.protocol.errors import StartupError

__all__ = ["Adapter", "Setup", "check_config", "load_adapter"]

# Each one's module and class. Not imported, since each brings in a part of transformers.
_ADAPTERS = {
    "gemma3": "gemma3.Gemma3",
    "gemma4": "gemma4.Gemma4",
    "idefics3": "idefics3.Idefics3",
    "internvl": "internvl.InternVL",
    "llava": "llava.Llava",
    "qwen2_5_vl": "qwen.qwen2_5_vl.Qwen25VL",
    "qwen2_audio": "qwen.qwen2_audio.Qwen2Audio",
    "qwen2_vl": "qwen.qwen2_vl.Qwen2VL",
    "qwen3_5": "qwen.qwen3_5.Qwen35",
    "qwen3_5_moe": "qwen.qwen3_5.Qwen35Moe",
    "qwen3_vl": "qwen.qwen3_vl.Qwen3VL",
    "qwen3_vl_moe": "qwen.qwen3_vl_moe.Qwen3VLMoe",
    "smolvlm": "smolvlm.SmolVLM",
}


def check_config(config: dict[str, Any], quantization: str | None = None) -> None:
    model_type = str(config.get("model_type"))
    if model_type not in _ADAPTERS:
        raise StartupError(
            f"There is no encoder for models of type {model_type!r}. One that takes only text "
            f"needs none; otherwise choose one of: {', '.join(_ADAPTERS)}."
        )
    check_scheme(config, quantization)


def load_adapter(setup: Setup) -> Adapter[Any]:
    check_config(config := setup.checkpoint.config, setup.quantization)
    module, _, name = _ADAPTERS[config["model_type"]].rpartition(".")
    adapter: Adapter[Any] = getattr(import_module(f"{__name__}.{module}"), name)(setup)
    return adapter
