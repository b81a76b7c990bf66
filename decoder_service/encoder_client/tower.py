"""Which tower this decoder's rows must come from, and so which encoders it accepts."""

from msgspec import Struct

from shared.model.snapshot import Files

OTHER_WEIGHTS = "it has other weights; start it with the same model and --revision"


class WantedTower(Struct, frozen=True, kw_only=True):
    """A checkpoint's tower, as far as a decoder can tell. Only an encoder reads its settings."""

    checkpoint_digest: str
    weights_digest: str
    files: Files  # config.json, and the processor's if the checkpoint has any
    # Where an encoder may find it.
    model: str = ""
    revision: str | None = None
    folder: str = ""  # on this host, where it outlasts a trainer's next save
    from_update: bool = False


class TowerIdentity(Struct, frozen=True):
    """Both are empty until an encoder has said."""

    tower_digest: str = ""
    fingerprint: str = ""


class EncoderIdentity(Struct, frozen=True):
    model_digest: str  # empty once an update has replaced its tower
    tower_digest: str  # empty for release 0.1.0
    dtype: str
    quantization: str | None
    fingerprint: str


class TowerPin:
    """The first encoder that is accepted sets the fingerprint, and only an update changes it."""

    def __init__(self, wanted: WantedTower, dtype: str, quantization: str | None) -> None:
        self.wanted, self.dtype, self.quantization = wanted, dtype, quantization
        self.identity = TowerIdentity()

    def is_foreign(self, encoder: EncoderIdentity) -> bool:
        """Whether it has another tower."""
        if self.identity.tower_digest and encoder.tower_digest:
            return encoder.tower_digest != self.identity.tower_digest
        same_checkpoint = encoder.model_digest == self.wanted.checkpoint_digest
        return not same_checkpoint and encoder.fingerprint != self.identity.fingerprint

    def may_replace(self, encoder: EncoderIdentity) -> bool:
        """One of the two has restarted since an update. Otherwise someone gave a wrong --model."""
        return self.wanted.from_update or not encoder.model_digest

    def objection(self, encoder: EncoderIdentity) -> str | None:
        """Why an encoder cannot be used."""
        if encoder.dtype != self.dtype:
            return f"it computes in {encoder.dtype}; start it with --dtype {self.dtype}"
        if encoder.quantization != self.quantization:
            if wanted := self.quantization:
                return f"it does not quantise its weights; start it with --quantization {wanted}"
            return f"it computes in {encoder.quantization}; start it without --quantization"
        if self.is_foreign(encoder):
            return OTHER_WEIGHTS
        if not self.identity.fingerprint:
            self.identity = TowerIdentity(encoder.tower_digest, encoder.fingerprint)
        if encoder.fingerprint != (pinned := self.identity.fingerprint):
            return (
                f"its fingerprint is {encoder.fingerprint}, not {pinned}; run one build "
                "on one kind of hardware or with one SPLITSERVE_KERNELS, or restart the decoder"
            )
        return None
