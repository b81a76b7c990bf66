"""Grammars without a server: compiled in this process, and followed byte by byte."""

import json
import random

import numpy as np
from llguidance import LLTokenizer

from decoder_service.preprocess.constraints.helper import translate
from decoder_service.tokenizer.grammar import new_matcher, next_mask
from splitserve import StructuredOutputs

_BYTES = LLTokenizer("byte")
_ENDINGS = [*b'"]}', _BYTES.eos_token]


def grammar_of(**constraint):
    return translate(StructuredOutputs(**constraint))


def matcher_of(schema):
    return new_matcher(_BYTES, grammar_of(json_schema=json.dumps(schema)))


def allows(schema, value):
    matcher = matcher_of(schema)
    next_mask(matcher)
    return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()


def random_answers(schema, count=15):
    """Seeded texts that the schema's grammar allows."""
    start, dice = matcher_of(schema), random.Random(0)
    for _ in range(count):
        matcher, text = start.deep_copy(), bytearray()
        while True:
            bits = np.unpackbits(np.frombuffer(next_mask(matcher), np.uint8), bitorder="little")
            endings = [token for token in _ENDINGS if bits[token]]
            hurry = endings and dice.random() < min(len(text) / 100, 0.5)
            token = dice.choice(endings if hurry else np.flatnonzero(bits).tolist())
            if token == _BYTES.eos_token:
                break
            matcher.consume_token(token)
            text.append(token)
        yield text.decode()
