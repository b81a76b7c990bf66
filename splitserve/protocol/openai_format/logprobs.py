"""Log-probabilities in the three shapes that clients expect."""

import math
from collections.abc import Sequence
from typing import Any

from splitserve.protocol.records import TokenLogprob

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def for_chat(tokens: Sequence[TokenLogprob], as_ids: bool = False) -> dict[str, Any]:
    def entry(token: TokenLogprob) -> dict[str, Any]:
        label = _by_id(token.token_id) if as_ids else token.text
        return {"token": label, "logprob": _finite(token.logprob), "bytes": list(token.token_bytes)}

    return {"content": [{**entry(t), "top_logprobs": list(map(entry, t.top))} for t in tokens]}


def for_completion(
    tokens: Sequence[TokenLogprob],
    offset: int,
    opening: tuple[int, str] | None = None,
    as_ids: bool = False,
) -> dict[str, list[Any]]:
    """`opening` is the id and text of an echoed prompt's first token, which nothing predicts."""
    rows: list[tuple[Any, ...]] = []
    if opening is not None:
        token_id, text = opening
        rows.append((_by_id(token_id) if as_ids else text, None, None, offset))
        offset += len(text)
    for token in tokens:
        top: dict[str, float] = {}
        for other in (*token.top, token):
            top.setdefault(_label(other, as_ids), _finite(other.logprob))
        rows.append((_label(token, as_ids), _finite(token.logprob), top, offset))
        offset += characters(token)
    names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    return {name: [row[column] for row in rows] for column, name in enumerate(names)}


def for_prompt(tokens: Sequence[TokenLogprob]) -> list[dict[str, Any] | None]:
    """vLLM's `prompt_logprobs`: by token id, the prompt's own token first."""
    return [None] + [
        {
            str(other.token_id): {
                "logprob": _finite(other.logprob),
                "rank": other.rank,
                "decoded_token": other.text,
            }
            for other in (token, *token.top)
        }
        for token in tokens
    ]


def characters(token: TokenLogprob) -> int:
    """How many characters begin in the token: all bytes but UTF-8's continuation bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in token.token_bytes)


def _by_id(token_id: int) -> str:
    return f"token_id:{token_id}"


def _label(token: TokenLogprob, as_id: bool) -> str:
    if as_id:
        return _by_id(token.token_id)
    # Labels are keys, and all parts of characters would share the replacement character.
    try:
        token.token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.token_bytes)
    return token.text


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else IMPOSSIBLE
