"""How the engine's helper and the ranks both use llguidance: its tokenizer, limits and errors."""

import functools
import json
import re
import threading
from collections.abc import Callable
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# llguidance recurses as deep as a schema's references lead. A grammar reaches a rank only after it
# has been built on a much smaller stack than the rank gives it.
TRIAL_STACK_BYTES = 8 * 2**20
RANK_STACK_BYTES = 4 * TRIAL_STACK_BYTES

# The parser holds four items for each property that may come next, and its time for one mask grows
# with their square.
MOST_OPTIONAL_PROPERTIES = 2048
_MOST_PARSER_ITEMS = 4 * MOST_OPTIONAL_PROPERTIES + 200
_LIMITS = LLParserLimits(max_items_in_row=_MOST_PARSER_ITEMS, verbose_errors=False)

_MAX_REASON = 300
_REASONS = {
    r'Unimplemented keys: \["propertyNames"': (
        "`propertyNames` must be one of a list, a pattern, a format and a range of lengths, "
        "with no `properties` or `patternProperties` beside it"
    ),
    r'Unimplemented keys: \["(.*?)"': r"the keyword `\1` is not supported; leave it out",
    r"Unknown format: (.{,40})": r"the format `\1` is not supported; give a `pattern` for it",
    r"oneOf constraints": "the arms of a `oneOf` may overlap; give each a tag, or use `anyOf`",
    r"look-?around": "a pattern has look-around or a word boundary that is not supported",
    r"Current row has|Too many items": (
        f"it leaves the parser more than {_MOST_PARSER_ITEMS} ways to go on from one place; "
        "use fewer alternatives"
    ),
    r"lexer error|fuel|too many (states|expressions)|too (big|large)": (
        "it needs more states than a grammar may have; use fewer or simpler patterns"
    ),
    r"grammar\.symbols\.len": "it needs more rules than a grammar may have; make it smaller",
    r"Unable to determine if regex": "the conditions on one string are too intricate to combine",
    r"Expecting object schema": "a schema must be a JSON object",
    r"NoExtension": "no text fits it",
}


class GrammarError(Exception):
    """A grammar cannot be built, or cannot go on. The message completes a sentence."""


def explain(error: str) -> str:
    """llguidance's error in our words, or else on one line."""
    for pattern, reason in _REASONS.items():
        if found := re.search(pattern, error):
            return found.expand(reason)
    return " ".join(error.partition("<non-verbose/>")[0].split())[:_MAX_REASON].rstrip(".")


def new_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)


def next_mask(matcher: LLMatcher) -> bytes:
    """A bit for each token that may come next. Once the grammar has stopped, the end tokens."""
    bits = matcher.compute_bitmask()
    if matcher.is_error():
        raise GrammarError(explain(matcher.get_error()))
    return bits


def start_thread(name: str, job: Callable[[], None], stack_bytes: int) -> threading.Thread:
    thread = threading.Thread(target=job, name=name, daemon=True)
    usual = threading.stack_size(stack_bytes)
    try:
        thread.start()
    finally:
        threading.stack_size(usual)
    return thread


def convert_tokenizer(tokenizer_json: str, size: int, eos_tokens: tuple[int, ...]) -> LLTokenizer:
    description = json.loads(tokenizer_json)
    description.update(padding=None, truncation=None)
    # llguidance tokenizes the text that a grammar forces. It would read "<image>" there as the
    # control token and then reject it, so control tokens get names that no text spells.
    model = description["model"]
    for token in description["added_tokens"]:
        name = token["content"]
        if token["special"] or (name.startswith("<") and name.endswith(">")):
            token["content"] = f"<\ufdd0{name}>"  # a noncharacter
            if isinstance(model["vocab"], list):  # of a unigram model: (name, score) by id
                for entry in model["vocab"][token["id"] : token["id"] + 1]:
                    entry[0] = token["content"]
            elif name in model["vocab"]:
                model["vocab"][token["content"]] = model["vocab"].pop(name)
            if model.get("unk_token") == name:
                model["unk_token"] = token["content"]
    # A tokenizer may know more tokens than its model, as Gemma 3's text models do.
    size = max([size, *(token["id"] + 1 for token in description["added_tokens"])])
    return LLTokenizer(json.dumps(description), size, list(eos_tokens) or None)


class GrammarTokenizer:
    """The tokenizer, as llguidance wants it. Converting holds the GIL for a second or so."""

    def __init__(self, folder: Path, size: int, eos_tokens: tuple[int, ...]) -> None:
        self._folder, self.size, self._eos_tokens = folder, size, eos_tokens

    @functools.cached_property
    def converted(self) -> LLTokenizer:
        tokenizer_json = (self._folder / "tokenizer.json").read_text(encoding="utf-8")
        return convert_tokenizer(tokenizer_json, self.size, self._eos_tokens)
