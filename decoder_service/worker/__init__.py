"""One rank. `serve.py` is its loop, and `rank.py` launches a step."""
