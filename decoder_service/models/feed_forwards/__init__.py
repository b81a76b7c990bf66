"""The half of a layer that takes each token alone. `models/block.py` says how to add a kind."""

from decoder_service.models.block import Block
from decoder_service.models.feed_forwards.dense import DenseMLP

KINDS: dict[str, type[Block]] = {"dense": DenseMLP}
