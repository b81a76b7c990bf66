"""Seeded request bodies with deep, wide, recursive and malformed schemas, and bulky options."""

import json
import random

from tests.support.heavy_requests import linked_definitions, terms, wide_object

_FORMATS = ["date", "email", "uuid4", "path", "base64", "ipvanynetwork", "time", "unheard-of"]
_ATOMS = ["a", ".", r"\d", "[a-m]", r"\w", r"\p{L}", "é", "[^x]", r"\b", "(?=a)", "(?!b)", "$"]
_KEYWORDS = ["type", "properties", "required", "oneOf", "allOf", "$ref", "$defs", "$id", "pattern"]
_KEYWORDS += ["format", "propertyNames", "enum", "const", "items", "minimum", "maxLength", "not"]
_JUNK = [None, True, -1, 1e300, 10**30, "", "#", "#/$defs/a/0", [], [[]], [{}], {}, {"a": []}]


class RandomRequests:
    def __init__(self, seed, vocab_size):
        self._dice, self._vocab_size = random.Random(seed), vocab_size

    def body(self):
        dice = self._dice
        body = {"max_tokens": dice.choice([1, 8, 40]), "seed": dice.getrandbits(32)}
        body["n"] = dice.choice([1, 1, 1, 2, 16])
        if dice.random() < 0.8:
            turns = self._size(3000) if dice.random() < 0.1 else 1
            body["messages"] = [{"role": "user", "content": "Go on."}] * turns
        else:
            body["prompt"] = terms(self._size(16))
        constraints = {
            "guided_json": lambda: json.dumps(self.document()),
            "guided_regex": lambda: self.pattern(4),
            "guided_choice": lambda: terms(self._size(20_000)),
        }
        options = {
            "bad_words": lambda: [*terms(self._size(20_000)), "a" * self._size(10_000)],
            "logit_bias": lambda: {token: dice.uniform(-100, 100) for token in self._tokens()},
            "stop_token_ids": self._tokens,
            "stop": lambda: terms(self._size(300)),
            "min_tokens": lambda: dice.randint(0, body["max_tokens"]),
            "no_repeat_ngram_size": lambda: self._size(5000),
            "repetition_penalty": lambda: 10 ** dice.uniform(-40, 40),
            "temperature": lambda: 10 ** dice.uniform(-40, 40),
        }
        [name] = dice.choices(list(constraints), [7, 2, 1])
        body[name] = constraints[name]()
        return body | {name: make() for name, make in options.items() if dice.random() < 0.12}

    def document(self):
        roll = self._dice.random()
        if roll < 0.08:
            return linked_definitions(self._size(5000))
        if roll < 0.16:
            return wide_object(self._size(4000), required=self._dice.random() < 0.3)
        if roll < 0.22:
            return self._doubling(self._size(60))
        return self.schema(4) | {"$defs": {name: self.schema(3) for name in "abc"}}

    def schema(self, depth):
        dice = self._dice

        def inner():
            return self.schema(depth - 1)

        def some():
            return [inner() for _ in range(dice.randint(1, 3))]

        def names():
            return dice.choice([{"pattern": self.pattern(2)}, {"enum": terms(9)}, {"maxLength": 5}])

        def arm(tag):
            return {"type": "object", "properties": {"tag": {"const": tag}, "value": inner()}}

        leaves = [
            lambda: {"type": dice.choice(["null", "boolean", "integer", "number", "string"])},
            lambda: {"type": "string", "pattern": self.pattern(3), "maxLength": self._size(10**6)},
            lambda: {"type": "string", "format": dice.choice(_FORMATS)},
            lambda: {"type": "number", "maximum": self._size(10**25), "multipleOf": 7},
            lambda: {"enum": terms(self._size(300))},
            lambda: {"$ref": dice.choice(["#", "#/$defs/a", "#/$defs/b", "#/$defs/c"])},
        ]
        branches = [
            lambda: {"type": "array", "items": inner(), "minItems": self._size(10**4) - 1},
            lambda: {"type": "array", "prefixItems": some()},
            lambda: {"type": "object", "properties": dict(zip("xyz", some(), strict=False))},
            lambda: {"type": "object", "propertyNames": names(), "additionalProperties": inner()},
            lambda: {dice.choice(["anyOf", "anyOf", "oneOf", "allOf"]): some()},
            lambda: {"oneOf": [arm(tag) for tag in terms(dice.randint(1, 3))]},
        ]
        schema = dice.choice(branches if depth and dice.random() < 0.7 else leaves)()
        if dice.random() < 0.03:
            schema[dice.choice(_KEYWORDS)] = dice.choice(_JUNK)
        return schema

    def pattern(self, depth):
        dice = self._dice
        if not depth:
            return dice.choices(_ATOMS, [20] * 8 + [1] * 4)[0]
        parts = [self.pattern(dice.randrange(depth)) for _ in range(dice.randint(1, 4))]
        repeat = dice.choice(["", "*", "+", "?", f"{{{self._size(300)}}}", "{0,40}"])
        return f"({dice.choice(['', '', '|']).join(parts)}){repeat}"

    def _doubling(self, length):
        """Each definition uses the next one twice, so that written out it would be huge."""
        keyword = self._dice.choice(["allOf", "anyOf", "oneOf", "prefixItems"])
        links = {f"n{i}": {keyword: [{"$ref": f"#/$defs/n{i + 1}"}] * 2} for i in range(length)}
        return {"$defs": links | {f"n{length}": self.schema(1)}, "$ref": "#/$defs/n0"}

    def _tokens(self):
        return [self._dice.randrange(self._vocab_size + 1) for _ in range(self._size(400))]

    def _size(self, most):
        """As likely to be about 10 as about 1,000."""
        return round(most ** self._dice.random())
