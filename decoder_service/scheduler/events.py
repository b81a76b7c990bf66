"""What the scheduler tells whoever watches it. Nothing that it decides depends on that."""

from decoder_service.scheduler.sequence import Sequence, WaitReason


class Events:
    """Each call comes as the thing happens, and must change nothing. This class ignores them."""

    def blocked(self, sequence: Sequence, pool: WaitReason) -> None:
        """It was examined, and stays in the queue for want of `pool`."""

    def admitted(self, sequence: Sequence) -> None:
        """It has its slot, its pages and its `held_items`, and `computed` is its prefix hit."""

    def preempted(self, sequence: Sequence) -> None:
        """It must give up what it holds, and queue again."""

    def interrupted(self, sequence: Sequence) -> None:
        """Likewise, because the ranks have lost their state."""

    def finished(self, sequence: Sequence) -> None:
        """It has ended, for whatever reason."""
