"""The operations of `sampling/interface.py`. One program walks one row of logits, in blocks.

A program's threads see each other's stores only after a barrier, so one follows each pass that
writes. Kernels take the fields that `sampling/launching.py` lists, whether they use them or not.
"""

import triton.language as tl

from shared.ops.gpu.jit import inline, kernel
from shared.ops.sampling import interface
from shared.ops.sampling.interface import OPTIONS, DrawStatus

_OPTION_COUNT = tl.constexpr(interface.OPTION_COUNT)
_LARGEST_LOGIT = tl.constexpr(interface.LARGEST_LOGIT)
_MASS_SCALE = tl.constexpr(interface.MASS_SCALE)
_SCORE_HEAD = tl.constexpr(interface.SCORE_HEAD)
_ALL_FORBIDDEN = tl.constexpr(DrawStatus.ALL_FORBIDDEN.value)
_NOT_FINITE = tl.constexpr(DrawStatus.NOT_FINITE.value)
_SPLITMIX_STEP = tl.constexpr(0x9E3779B97F4A7C15)
_WORST_KEY = tl.constexpr(0x7F800000)  # that of -inf


def _field(name: str) -> tl.constexpr:
    return tl.constexpr((OPTIONS.names or ()).index(name))


_SEED, _CHOICE, _RULES = map(_field, ("seed", "choice", "rules"))
_PROMPT_LENGTH, _MIN_TOKENS = map(_field, ("prompt_length", "min_tokens"))
_NGRAM_SIZE, _TEMPERATURE = map(_field, ("no_repeat_ngram_size", "temperature"))
_TOP_K, _TOP_P, _LOG_MIN_P = map(_field, ("top_k", "top_p", "log_min_p"))
_REPETITION, _FREQUENCY, _PRESENCE = (
    _field(f"{kind}_penalty") for kind in ("repetition", "frequency", "presence")
)


@inline
def _float(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.float64, bitcast=True)


@inline
def _is_penalized(own: tl.tensor) -> tl.tensor:
    others = (_float(own + _FREQUENCY) != 0) | (_float(own + _PRESENCE) != 0)
    return others | (_float(own + _REPETITION) != 1)


@inline
def _penalize(
    x: tl.tensor,
    width: tl.tensor,
    counts: tl.tensor,
    drafts: tl.tensor,
    draft_count: tl.tensor,
    own: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    repetition, frequency = _float(own + _REPETITION), _float(own + _FREQUENCY)
    presence = _float(own + _PRESENCE)
    for start in range(0, width, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        count = tl.load(counts + ids, ids < width, 0)
        for index in range(draft_count):
            count += tl.where(ids == tl.load(drafts + index), 2, 0)
        y = tl.load(x + ids, count > 0, 1.0).to(tl.float64)
        y = tl.where(y > 0, y / repetition, y * repetition).to(tl.float32)
        y = tl.where(y > _LARGEST_LOGIT, _LARGEST_LOGIT, y)  # NaN passes both
        y = tl.where(y < -_LARGEST_LOGIT, -_LARGEST_LOGIT, y)
        less = y.to(tl.float64) - (frequency * (count // 2).to(tl.float64) + presence)
        tl.store(x + ids, tl.where(count > 1, less.to(tl.float32), y), count > 0)


@inline
def _ban_by_rules(
    x: tl.tensor,
    rules: tl.tensor,
    answer: tl.tensor,
    generated: tl.tensor,
    min_tokens: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    ends, end_count = rules + 3 + 2 * tl.load(rules), tl.load(rules + 1)
    for start in range(0, tl.where(generated < min_tokens, end_count, 0), BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(x + tl.load(ends + at, at < end_count, 0), float("-inf"), at < end_count)

    edges = ends + end_count
    first_edges, node, left = edges + tl.load(rules + 2), tl.full((), 0, tl.int32), generated
    while node >= 0:
        token = tl.load(answer + left - 1, left > 0, 0)
        first, stop = tl.load(first_edges + node), tl.load(first_edges + node + 1)
        node = tl.full((), -1, tl.int32)
        for start in range(first, stop, BLOCK):
            at = start + tl.arange(0, BLOCK)
            edge = tl.load(edges + at, at < stop, 0)
            tl.store(x + (-1 - edge), float("-inf"), edge < 0)
            follows = (at < stop) & (edge == token) & (left > 0)
            node = tl.maximum(node, tl.max(tl.where(follows, at + 1, -1), 0))
        left -= 1


@inline
def _ban_repeated_ngrams(
    x: tl.tensor, text: tl.tensor, length: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    for start in range(size - 1, length, BLOCK):
        ends = start + tl.arange(0, BLOCK)
        same, back = ends < length, tl.full((), 1, tl.int32)
        while (back < size) & (tl.max(same.to(tl.int32), 0) > 0):
            same &= tl.load(text + ends - back, same, 0) == tl.load(text + length - back)
            back += 1
        tl.store(x + tl.load(text + ends, same, 0), float("-inf"), same)


@kernel()
def adjust(
    width: tl.tensor,
    logits: tl.tensor,
    logits_stride: tl.tensor,
    option_table: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    drafts: tl.tensor,
    masks: tl.tensor,
    mask_of_row: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot, length = tl.load(slots + row).to(tl.int64), tl.load(lengths + row)
    x, own = logits + row * logits_stride, option_table + slot * _OPTION_COUNT
    text, address = tokens + slot * positions, tl.load(own + _RULES)
    rules = address.to(tl.pointer_type(tl.int32))

    if address != 0:
        biases = tl.load(rules)
        for start in range(0, biases, BLOCK):
            at = start + tl.arange(0, BLOCK)
            biased = x + tl.load(rules + 3 + at, at < biases, 0)
            bias = tl.load(rules + 3 + biases + at, at < biases, 0).to(tl.float32, bitcast=True)
            tl.store(biased, tl.load(biased, at < biases) + bias, at < biases)
    tl.debug_barrier()
    if _is_penalized(own):
        drafted = tl.load(drafts + row)
        _penalize(x, width, counts + slot * width, text + length - drafted, drafted, own, BLOCK)
    tl.debug_barrier()  # the bans all store -inf, so they need no order among them
    if address != 0:
        prompt, min_tokens = tl.load(own + _PROMPT_LENGTH), tl.load(own + _MIN_TOKENS)
        _ban_by_rules(x, rules, text + prompt, length - prompt, min_tokens, BLOCK)
    size = tl.load(own + _NGRAM_SIZE)
    if (size > 0) & (size <= length):
        _ban_repeated_ngrams(x, text, length, size.to(tl.int32), BLOCK)
    mask = tl.load(mask_of_row + row).to(tl.int64)
    for start in range(0, tl.where(mask >= 0, width, 0), BLOCK):
        ids = start + tl.arange(0, BLOCK)
        words = tl.load(masks + mask * ((width + 31) // 32) + ids // 32, ids < width, -1)
        tl.store(x + ids, float("-inf"), (words >> (ids % 32)) & 1 == 0)


@inline
def _block(x: tl.tensor, start: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    ids = start + tl.arange(0, BLOCK)
    return tl.load(x + ids, ids < width, float("-inf"))


@inline
def _highest(x: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """NaN counts as plus infinity."""
    tops = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, width, BLOCK):
        y = _block(x, start, width, BLOCK)
        tops = tl.maximum(tops, tl.where(y == y, y, float("inf")))
    return tl.max(tops, 0)


@inline
def _key(y: tl.tensor) -> tl.tensor:
    """An int32 that ascends from the best logit to the worst."""
    bits = y.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits & 0x7FFFFFFF, -bits)


@inline
def _weight(y: tl.tensor, BY_MASS: tl.constexpr) -> tl.tensor:
    if BY_MASS:  # noqa: SIM108 (the branches have different types)
        weight = (tl.exp(y) * _MASS_SCALE).to(tl.int64)
    else:
        weight = tl.full(y.shape, 1, tl.int32)
    return weight


@inline
def _cutoff(
    x: tl.tensor,
    width: tl.tensor,
    top: tl.tensor,
    wanted: tl.tensor,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The fewest best that weigh `wanted`: all above a value, and so many that equal it.

    Each pass weighs the tokens up to three keys, and keeps a quarter of the range of keys.
    """
    low, high = _key(top).to(tl.int64), tl.full((), _WORST_KEY, tl.int64)
    ahead = tl.full((), 0, tl.int64)  # the weight before `low`
    while low < high:
        a, b, c = low + (high - low) // 4, low + (high - low) // 2, low + (high - low) * 3 // 4
        to_a = tl.zeros((BLOCK,), tl.int64 if BY_MASS else tl.int32)
        to_b, to_c = to_a, to_a
        for start in range(0, width, BLOCK):
            y = _block(x, start, width, BLOCK)
            keys, weights = _key(y), _weight(y, BY_MASS)
            to_a += tl.where(keys <= a.to(tl.int32), weights, 0)
            to_b += tl.where(keys <= b.to(tl.int32), weights, 0)
            to_c += tl.where(keys <= c.to(tl.int32), weights, 0)
        low, high, ahead = _narrowed(low, high, ahead, a, tl.sum(to_a, 0), wanted, BY_MASS)
        low, high, ahead = _narrowed(low, high, ahead, b, tl.sum(to_b, 0), wanted, BY_MASS)
        low, high, ahead = _narrowed(low, high, ahead, c, tl.sum(to_c, 0), wanted, BY_MASS)
    size = tl.abs(low).to(tl.int32).to(tl.float32, bitcast=True)
    value = tl.where(low > 0, -size, size)
    each = tl.maximum(_weight(value, BY_MASS).to(tl.int64), 1)
    return value, ((wanted - ahead + each - 1) // each).to(tl.int32)


@inline
def _narrowed(
    low: tl.tensor,
    high: tl.tensor,
    ahead: tl.tensor,
    key: tl.tensor,
    weight: tl.tensor,
    wanted: tl.tensor,
    BY_MASS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    short = weight < wanted
    high = tl.where(short, high, tl.minimum(high, key))
    low = tl.where(short, key + 1, low)
    if not BY_MASS:  # any key in the gap after the last wanted token will do
        low = tl.where(weight == wanted, high, low)
    return low, high, tl.where(short, weight.to(tl.int64), ahead)


@inline
def _kept(y: tl.tensor, value: tl.tensor, ties: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Which of a block pass a cutoff, and the ties that are left for the next."""
    tied = (y == value).to(tl.int32)
    return (y > value) | ((tied > 0) & (tl.cumsum(tied, 0) <= ties)), ties - tl.sum(tied, 0)


@inline
def _keep_best(
    x: tl.tensor, width: tl.tensor, wanted: tl.tensor, BY_MASS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    value, ties = _cutoff(x, width, tl.full((), 0, tl.float32), wanted, BY_MASS, BLOCK)
    for start in range(0, width, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        kept, ties = _kept(_block(x, start, width, BLOCK), value, ties)
        tl.store(x + ids, float("-inf"), (ids < width) & (kept == 0))
    tl.debug_barrier()


@kernel()
def truncate(
    width: tl.tensor,
    logits: tl.tensor,
    logits_stride: tl.tensor,
    option_table: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    drafts: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    x, own = logits + row * logits_stride, option_table + tl.load(slots + row) * _OPTION_COUNT
    temperature = _float(own + _TEMPERATURE).to(tl.float32)
    if temperature == 0:
        return
    top = _highest(x, width, BLOCK)
    if tl.abs(top) == float("inf"):
        return

    floor = _float(own + _LOG_MIN_P).to(tl.float32)
    for start in range(0, width, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        y = tl.div_rn(_block(x, start, width, BLOCK) - top, temperature)
        tl.store(x + ids, tl.where(y >= floor, y, float("-inf")), ids < width)
    tl.debug_barrier()

    top_k, top_p = tl.load(own + _TOP_K), _float(own + _TOP_P)
    if (top_k > 0) & (top_k < width):
        _keep_best(x, width, top_k, False, BLOCK)
    if top_p < 1:
        masses = tl.zeros((BLOCK,), tl.int64)
        for start in range(0, width, BLOCK):
            masses += _weight(_block(x, start, width, BLOCK), True)
        total = tl.sum(masses, 0)
        wanted = tl.ceil(top_p * total.to(tl.float64)).to(tl.int64)
        _keep_best(x, width, tl.minimum(wanted, total), True, BLOCK)


@inline
def _mix(z: tl.tensor) -> tl.tensor:
    """SplitMix64's output function."""
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@inline
def _gumbel_max(x: tl.tensor, width: tl.tensor, key: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    top, best = tl.full((), float("-inf"), tl.float64), tl.full((), 0, tl.int32)
    for start in range(0, width, BLOCK):
        ids, y = start + tl.arange(0, BLOCK), _block(x, start, width, BLOCK)
        bits = _mix(key + (ids + 1).to(tl.uint64) * _SPLITMIX_STEP) >> 12
        # The noise is below -ln(uniform), so few blocks need float64, which is slow on most GPUs.
        bound = 36.05 - tl.log(bits.to(tl.float32) + 0.5)  # ln(2 ** 52), and a margin
        if tl.max(y + bound, 0).to(tl.float64) > top:
            uniform = (bits.to(tl.float64) + 0.5) * 2.220446049250313e-16  # 2 ** -52
            scores = y.to(tl.float64) - tl.log(-tl.log(1 - uniform))  # 1 - uniform is exact
            highest = tl.max(scores, 0)
            best = tl.where(highest > top, tl.min(tl.where(scores == highest, ids, width), 0), best)
            top = tl.maximum(top, highest)
    return best


@inline
def _first_of(x: tl.tensor, width: tl.tensor, value: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    firsts = tl.zeros((BLOCK,), tl.int32) + width
    for start in range(0, width, BLOCK):
        found = tl.where(
            _block(x, start, width, BLOCK) == value, start + tl.arange(0, BLOCK), width
        )
        firsts = tl.minimum(firsts, found)
    return tl.min(firsts, 0)


@kernel()
def draw(
    width: tl.tensor,
    logits: tl.tensor,
    logits_stride: tl.tensor,
    option_table: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    drafts: tl.tensor,
    drawn: tl.tensor,
    outcomes: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot, length = tl.load(slots + row).to(tl.int64), tl.load(lengths + row)
    x, own = logits + row * logits_stride, option_table + slot * _OPTION_COUNT
    top, token = _highest(x, width, BLOCK), tl.full((), 0, tl.int32)
    if tl.abs(top) < float("inf"):
        if _float(own + _TEMPERATURE) > 0:
            key = _mix(tl.load(own + _SEED).to(tl.uint64) + _SPLITMIX_STEP)
            counter = (tl.load(own + _CHOICE).to(tl.uint64) << 32) | length.to(tl.uint64)
            token = _gumbel_max(x, width, _mix(key ^ counter), BLOCK)
        else:
            token = _first_of(x, width, top, BLOCK)
    outcome = tl.where(top == float("-inf"), _ALL_FORBIDDEN, 0)
    tl.store(outcomes + row, tl.where(top == float("inf"), _NOT_FINITE, outcome))
    tl.store(drawn + row, token)
    if tl.load(drafts + row) == 0:
        tl.store(tokens + slot * positions + length, token)
        count = counts + slot * width + token
        tl.store(count, tl.load(count) + 2, _is_penalized(own))


@kernel()
def score(
    width: tl.tensor,
    logits: tl.tensor,
    logits_stride: tl.tensor,
    tokens: tl.tensor,
    alternatives: tl.tensor,
    out: tl.tensor,
    out_width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    wanted = tl.load(alternatives + row)
    if wanted < 0:
        return
    x, token, own_out = logits + row * logits_stride, tl.load(tokens + row), out + row * out_width
    top, own = _highest(x, width, BLOCK), tl.load(x + token)
    totals, ahead = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, width, BLOCK):
        y = _block(x, start, width, BLOCK)
        totals += tl.exp(y - top)
        ahead += ((y > own) | ((y == own) & (start + tl.arange(0, BLOCK) < token))).to(tl.int32)
    tl.store(own_out, top.to(tl.int32, bitcast=True))
    tl.store(own_out + 1, tl.log(tl.sum(totals, 0)).to(tl.int32, bitcast=True))
    tl.store(own_out + 2, own.to(tl.int32, bitcast=True))
    tl.store(own_out + 3, 1 + tl.sum(ahead, 0))

    if wanted > 0:
        value, ties = _cutoff(x, width, top, wanted.to(tl.int64), False, BLOCK)
        found = tl.full((), 0, tl.int32)
        for start in range(0, width, BLOCK):
            y = _block(x, start, width, BLOCK)
            kept, ties = _kept(y, value, ties)
            place = found + tl.cumsum(kept.to(tl.int32), 0) - 1
            pair, kept = own_out + _SCORE_HEAD + 2 * place, kept & (place < wanted)
            tl.store(pair, start + tl.arange(0, BLOCK), kept)
            tl.store(pair + 1, y.to(tl.int32, bitcast=True), kept)
            found += tl.sum(kept.to(tl.int32), 0)


KERNELS = {"adjust": adjust, "truncate": truncate, "draw": draw, "score": score}
