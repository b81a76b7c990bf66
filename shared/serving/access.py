"""Who may call a service. Every protocol asks here."""

import hashlib
import hmac

from shared.serving.listening import is_local
from splitserve.protocol.errors import AuthenticationError, PermissionDeniedError
from splitserve.settings import ServiceSettings


class Keys:
    """The keys of one service. Only their digests are kept, so none can reach a log."""

    def __init__(self, settings: ServiceSettings) -> None:
        self._api = [_digest(key) for key in settings.api_key]
        self._admin = [_digest(settings.admin_key)] if settings.admin_key else []
        self._open_to_others = not (self._api or self._admin or is_local(settings.host))

    def check(
        self, authorization: str | None, *, changes_state: bool = False, names_path: bool = False
    ) -> None:
        """Raises unless the `authorization` header allows the call."""
        if names_path and self._open_to_others:
            raise PermissionDeniedError(
                "This call names a path on the server's host, which listens beyond loopback with "
                "no key; start it with --admin-key, and send that."
            )
        needs_admin = changes_state and bool(self._admin)
        if not needs_admin and not self._api:
            return
        flag = "--admin-key" if needs_admin else "--api-key"
        scheme, _, key = (authorization or "").strip().partition(" ")
        if scheme.lower() != "bearer":
            raise AuthenticationError(
                f"This call needs the server's {flag}; send it as 'Authorization: Bearer KEY'."
            )
        presented = _digest(key.strip())
        if _among(presented, self._admin):
            return
        if not _among(presented, self._api):
            raise AuthenticationError(f"The key is not valid; send the server's {flag}.")
        if needs_admin:
            raise PermissionDeniedError("This call changes state; send the server's --admin-key.")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="backslashreplace")).digest()


def _among(digest: bytes, known: list[bytes]) -> bool:
    # Digests have one length and the sum visits them all, so the time tells nothing of a key.
    return sum(hmac.compare_digest(digest, other) for other in known) > 0
