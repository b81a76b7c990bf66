"""A file gives the same pixels or samples whichever instructions the libraries find."""

import shutil

import pytest

from tests.encoder_service.media.test_profiles import TO_P3, rgb_profile
from tests.support.baseline import at_baseline, needs_avx2
from tests.support.readings import files, readings

pytestmark = needs_avx2


@pytest.fixture(scope="module")
def samples():
    return files(rgb_profile(TO_P3))


def assert_same_readings(samples, *emulator):
    """Returns the libraries that would have differed."""
    ours, controls = readings(samples)
    theirs, their_controls = at_baseline(readings, samples, emulator=emulator)
    assert theirs == ours
    assert len(set(ours.values())) > 0.9 * len(ours)  # a few lossless files hold the same
    return {name for name in controls if controls[name] != their_controls[name]}, set(controls)


@pytest.mark.ci
def test_with_each_library_held_to_its_baseline(samples):
    differing, every = assert_same_readings(samples)
    assert differing == every


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs QEMU")
def test_on_an_emulated_cpu_without_avx(samples):
    """This reaches the libraries that have no switch, such as PDFium, libwebp and libde265."""
    differing, every = assert_same_readings(samples, "qemu-x86_64", "-cpu", "Nehalem")
    assert differing == every - {"FFmpeg's scaler"}  # which needs only SSSE3 for its quick path
