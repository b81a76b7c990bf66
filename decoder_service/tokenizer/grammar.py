"""The tokenizer in the form that llguidance takes."""

import functools
import json
from pathlib import Path

from llguidance import LLTokenizer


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
    """The tokenizer, as llguidance wants it. That takes a second, so it waits for first use."""

    def __init__(self, folder: Path, size: int, eos_tokens: tuple[int, ...]) -> None:
        self._folder, self.size, self._eos_tokens = folder, size, eos_tokens

    @functools.cached_property
    def converted(self) -> LLTokenizer:
        tokenizer_json = (self._folder / "tokenizer.json").read_text(encoding="utf-8")
        return convert_tokenizer(tokenizer_json, self.size, self._eos_tokens)
