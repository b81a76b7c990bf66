"""The half of a layer in which tokens see each other. `models/block.py` says how to add a kind."""

from decoder_service.models.block import Block
from decoder_service.models.mixers.attention import Attention

KINDS: dict[str, type[Block]] = {"attention": Attention}
