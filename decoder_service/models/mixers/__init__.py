"""The half of a layer in which tokens see each other. See `models/sublayer.py` to add a kind."""

from decoder_service.models.mixers.attention import Attention
from decoder_service.models.mixers.gated_delta import GatedDelta
from decoder_service.models.sublayer import Sublayer

KINDS: dict[str, type[Sublayer]] = {"attention": Attention, "gated_delta": GatedDelta}
