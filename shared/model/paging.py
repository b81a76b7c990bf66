"""The size of a KV page, which the scheduler allocates by and the kernels are built for."""

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
