"""The decoder's client for its encoders: it finds them, routes to them and retries."""

from decoder_service.encoder_client.client import EncoderClient
from decoder_service.encoder_client.priority import Priority
from decoder_service.encoder_client.tower import WantedTower
from shared.region import BlocksBusyError

__all__ = ["BlocksBusyError", "EncoderClient", "Priority", "WantedTower"]
