"""Reads a `config.json` into a `ModelSpec`, and refuses what is not implemented.

It is read as plain JSON, because importing transformers would hold the ranks' start back.
"""
