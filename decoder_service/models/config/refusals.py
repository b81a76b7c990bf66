"""How an option that is not implemented stops the start."""

from collections.abc import Container
from typing import NoReturn

from decoder_service.models.config.text_models import Config
from splitserve.protocol.errors import StartupError

# Each with the value that turns it off.
_UNIMPLEMENTED: Config = {
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "rope_interleaved": False,
    "qk_layer_norms": False,
    "use_resampler": False,
    "add_cross_attention": False,
    "use_bidirectional_attention": False,
    "is_causal": True,
    "attn_output_gate": True,
}


def refuse(option: str, value: object) -> NoReturn:
    raise StartupError(
        f"The model's config sets {option} to {value!r:.80}, which is not implemented; "
        "use a checkpoint without it."
    )


def refuse_unimplemented(options: Config, implemented: Container[str] = ()) -> None:
    for name, off in _UNIMPLEMENTED.items():
        if name not in implemented and options.get(name) not in (None, off):
            refuse(name, options[name])
