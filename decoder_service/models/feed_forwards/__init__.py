"""The half of a layer that takes each token alone. See `models/sublayer.py` to add a kind."""

from decoder_service.models.feed_forwards.dense import DenseMLP
from decoder_service.models.feed_forwards.dense_and_experts import DenseAndExperts
from decoder_service.models.feed_forwards.experts import Experts
from decoder_service.models.sublayer import Sublayer

KINDS: dict[str, type[Sublayer]] = {
    "dense": DenseMLP,
    "experts": Experts,
    "dense_and_experts": DenseAndExperts,
}
