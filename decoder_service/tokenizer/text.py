"""Text to token ids, and token ids to bytes."""

import json
import re
import secrets
from collections.abc import Callable, Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

from blake3 import blake3
from tokenizers import AddedToken, Tokenizer

from decoder_service.tokenizer.formats import MARKER_TEXTS
from splitserve.protocol.errors import StartupError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def load_tokenizer(folder: Path) -> Any:
    """transformers' own tokenizer, since its classes amend what `tokenizer.json` says."""
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(f"Cannot load the tokenizer in {folder}: {cause}") from error


class TextTokenizer:
    """Tells the control tokens that a template wrote from those that a user typed.

    `escape` breaks up each control token in a user's text with a random mark. `encode` cuts at the
    control tokens that are still whole, takes the marks out and tokenizes each stretch as text.
    """

    def __init__(self, tokenizer: Any, template: str = "") -> None:
        added: dict[int, AddedToken] = tokenizer.added_tokens_decoder
        self.controls = {t.content: id_ for id_, t in added.items() if _is_control(t, template)}
        controls = [added[token_id] for token_id in self.controls.values()]
        self._controls = re.compile(f"({_any_of(map(_as_tokenizer_matches, controls))})")
        self._typed = re.compile(_typed_controls([token.content for token in controls]))
        self._mark = _nonce()
        self._escaped_mark = json.dumps(self._mark)[1:-1]  # as a template may write it

        # All stretches go through in one call, around a stand-in for the control tokens. A stretch
        # tokenized by itself would count as the start of a text, where some tokenizers add a space.
        description = tokenizer.backend_tokenizer.to_str()
        self._backend = Tokenizer.from_str(description)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.add_special_tokens([_as_special(t) for t in controls if not t.special])
        self._backend.encode_special_tokens = True  # transformers' `split_special_tokens`
        pieces = self._backend.get_vocab()
        self._cut = _nonce()
        self._backend.add_tokens([AddedToken(self._cut, normalized=False, special=False)])
        self._cut_id = self._backend.token_to_id(self._cut)

        decode = _piece_decoder(json.loads(description)["decoder"])
        self._bytes = {token_id: decode(piece) for piece, token_id in pieces.items()}
        self._bytes.update((token_id, token.content.encode()) for token_id, token in added.items())
        self.digest = blake3(description.encode()).hexdigest()
        self.control_ids = frozenset(token_id for token_id, t in added.items() if t.special)
        # Docling's models write their markup in control tokens, and without it only scraps remain.
        self.skips_controls = "<doctag>" not in self.controls
        self.longest_token = max(map(len, self._bytes.values()))

    def control_id(self, token: str) -> int:
        return self.controls[token]

    def escape(self, text: str) -> str:
        return self._typed.sub(lambda match: match[0] + self._mark, text)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return self.encode_all([text], add_special_tokens=add_special_tokens)[0]

    def encode_all(self, texts: list[str], *, add_special_tokens: bool = False) -> list[list[int]]:
        split = [self._controls.split(text) for text in texts]
        joined = [self._unescape(self._cut.join(parts[::2])) for parts in split]
        controls = (self.controls[token.strip()] for parts in split for token in parts[1::2])
        # Of the tokenizer's methods, only those for batches release the GIL.
        encodings = self._backend.encode_batch_fast(joined, add_special_tokens=add_special_tokens)
        return [
            [next(controls) if token == self._cut_id else token for token in encoding.ids]
            for encoding in encodings
        ]

    def token_bytes(self, token: int) -> bytes:
        """Empty for the ids that only pad the model's vocabulary."""
        return self._bytes.get(token, b"")

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")

    def _unescape(self, text: str) -> str:
        return text.replace(self._mark, "").replace(self._escaped_mark, "")


def _is_control(token: AddedToken, template: str) -> bool:
    """Qwen's `<think>` is no special token. Nor is Gemma's `<table>`, but that one is only text."""
    text = token.content
    is_tag = text.startswith("<") and text.endswith(">")
    return token.special or text in MARKER_TEXTS or (is_tag and ("|" in text or text in template))


def _as_special(token: AddedToken) -> AddedToken:
    return AddedToken(token.content, special=True, normalized=token.normalized)


def _nonce() -> str:
    """Digits between two noncharacters: no template filter changes it and no user can guess it."""
    return f"\ufdd0{secrets.randbits(96)}\ufdd1"


def _any_of(patterns: Iterable[str]) -> str:
    return "|".join(sorted(patterns, key=len, reverse=True)) or "(?!)"


def _typed_controls(tokens: list[str]) -> str:
    """Matches the first character of a token, or of a token's beginning that ends the text.

    The next part might finish that one. The pattern is a trie, since a search holds the GIL.
    """

    def branches(words: list[str], form: str) -> list[str]:
        groups = groupby(sorted(words), key=lambda word: word[0])
        return [
            form.format(re.escape(first), rest([word[1:] for word in group]))
            for first, group in groups
        ]

    def rest(words: list[str]) -> str:
        return "" if "" in words else _any_of([*branches(words, "{}(?:{})"), r"\s*\Z"])

    return _any_of(branches(tokens, "{}(?={})"))


def _as_tokenizer_matches(token: AddedToken) -> str:
    before, after = (r"\s*" if strips else "" for strips in (token.lstrip, token.rstrip))
    return f"{before}{re.escape(token.content)}{after}"


def _piece_decoder(decoder: dict[str, Any] | None) -> Callable[[str], bytes]:
    kinds = {step["type"] for step in decoder.get("decoders", [decoder])} if decoder else set()
    if "ByteLevel" in kinds:
        return _from_byte_level
    if kinds & {"ByteFallback", "Metaspace"}:
        return _from_sentencepiece
    raise StartupError(
        f"The tokenizer's decoder ({', '.join(sorted(kinds)) or 'none'}) is not supported; "
        "use a model with a byte-level or SentencePiece tokenizer."
    )


# Byte-level BPE spells each byte that is not a printable Latin-1 character as U+0100 and up.
_UNPRINTABLE = {256 + index: byte for index, byte in enumerate([*range(33), *range(127, 161), 173])}


def _from_byte_level(piece: str) -> bytes:
    return piece.translate(_UNPRINTABLE).encode("latin-1", errors="replace")


def _from_sentencepiece(piece: str) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return piece.replace("\u2581", " ").encode()
