import time

from decoder_service.engine.recovery.blocklist import CrashBlocklist
from decoder_service.plan import SamplerSpec
from decoder_service.scheduler.sequence import PlaceholderRange, Placement, Sequence


def sequence(tokens=(1, 2), key=b"a", salt=b"", **sampler):
    media = (Placement(key, (PlaceholderRange(0, 0, 1),)),)
    return Sequence(tuple(tokens), 9, SamplerSpec(**sampler), media, salt=salt)


def test_a_retry_is_recognised_with_any_seed_and_no_other_request_is():
    blocklist, fatal = CrashBlocklist(), sequence(seed=1, choice=1)
    fatal.append(3)
    blocklist.add(fatal)
    assert sequence(seed=2) in blocklist
    others = sequence((1, 3)), sequence(key=b"b"), sequence(salt=b"x"), sequence(top_k=2)
    assert not any(other in blocklist for other in others)


def test_an_entry_is_forgotten_with_time_and_with_numbers(monkeypatch):
    blocklist = CrashBlocklist()
    for token in range(300):
        blocklist.add(sequence([token]))
    assert (sequence([0]) in blocklist, sequence([299]) in blocklist) == (False, True)
    later = time.monotonic() + 4000
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert sequence([299]) not in blocklist
