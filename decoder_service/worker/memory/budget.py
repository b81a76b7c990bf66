"""The arithmetic that divides a rank's share of its device, and sizes its KV cache."""

from dataclasses import dataclass

from decoder_service.worker.messages import RankConfig
from shared.device import Memory
from splitserve.protocol.errors import StartupError
from splitserve.protocol.records import MemoryBudget
from splitserve.settings import DECODER_SHARE, MIB

# The prefix cache ends up in every page, and few want most of their computer's memory to go there.
DEFAULT_CPU_TOKENS = 256 * 512
_LEAST_LOWERED_CONTEXT = 2048  # a server with less room is more likely a mistake than a wish


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """What a rank finds once its weights are loaded."""

    memory: Memory
    on_cpu: bool
    ranks: int  # on this device, itself included
    weights_bytes: int
    step_bytes: int
    outside_bytes: int


def page_bytes(config: RankConfig) -> int:
    return config.cache_layout().page_bytes


def divide(config: RankConfig, found: Measurements) -> MemoryBudget:
    """The KV cache gets whole pages: as many as a flag says, or else all that the share leaves."""
    settings, page, paging = config.settings, page_bytes(config), config.paging()
    fraction = settings.memory_fraction or DECODER_SHARE
    share = int(found.memory.total_bytes * fraction) // found.ranks
    parts = found.weights_bytes, found.step_bytes, found.outside_bytes
    left = max(0, share - sum(parts))
    # On the CPU, the caches of the other ranks count as free until they are written.
    free = found.memory.free_bytes // (found.ranks if found.on_cpu else 1)
    free = max(0, free - found.step_bytes)

    if config.kv_pages is not None:
        pages = config.kv_pages
    elif settings.kv_cache_tokens is not None:
        pages = paging.pages_to_keep(settings.kv_cache_tokens)
        _check_fits(pages * page, free, "--kv-cache-tokens")
    elif settings.kv_cache_size is not None:
        pages = settings.kv_cache_size // page
        _check_fits(pages * page, free, "--kv-cache-size")
    else:
        pages, context = min(left, free) // page, config.max_model_len
        if pages < paging.pages_to_run(_least_context(config)):
            raise StartupError(_too_small(config, MemoryBudget(share, *parts, left), free))
        if found.on_cpu and settings.memory_fraction is None:
            wanted = max(paging.pages_to_run(context), paging.pages_to_keep(DEFAULT_CPU_TOKENS))
            pages = min(pages, wanted, settings.max_num_seqs * paging.pages_to_keep(context))
    return MemoryBudget(share, *parts, pages * page)


def breakdown(budget: MemoryBudget) -> str:
    return (
        f"a share of {_mib(budget.share_bytes)}, less {_mib(budget.weights_bytes)} of weights, "
        f"{_mib(budget.step_bytes)} for a step and {_mib(budget.outside_bytes)} outside torch"
    )


def _least_context(config: RankConfig) -> int:
    return config.settings.max_model_len or min(config.max_model_len, _LEAST_LOWERED_CONTEXT)


def _too_small(config: RankConfig, budget: MemoryBudget, free: int) -> str:
    tokens = _least_context(config)
    needed = config.paging().pages_to_run(tokens) * page_bytes(config)
    left = budget.kv_cache_bytes
    rest, fix = f"leaves {_mib(left)}", "raise --memory-fraction"
    if left >= needed:
        rest, fix = f"{rest}, of which only {_mib(free)} is free", "free some memory"
    return (
        f"One request of {tokens} tokens needs {_mib(needed)} of KV cache on "
        f"{config.shard}, but {breakdown(budget)}, {rest}; {fix}, or lower --max-model-len."
    )


def _check_fits(size: int, free: int, flag: str) -> None:
    if size > free:
        raise StartupError(
            f"The KV cache would take {_mib(size)}, but only {_mib(free)} is free; lower {flag}."
        )


def _mib(size: int) -> str:
    return f"{size / MIB:.1f} MiB"
