"""The plans for building windows, run on lists of tap numbers in place of data."""

import pytest

from poolkit.backends.cpu.window.separable.doubling import doublings_for

WINDOWS = [*range(1, 140), 250, 1001, 4096, 4099]


def assert_is_window(taps, window, may_overlap):
    if may_overlap:  # the first and the last of equals must both come out right
        assert list(dict.fromkeys(taps)) == list(range(window))
        assert list(dict.fromkeys(reversed(taps))) == list(reversed(range(window)))
    else:
        assert taps == list(range(window))


@pytest.mark.parametrize("may_overlap", [False, True])
def test_doubling_passes_meet_every_tap_in_order(may_overlap):
    for window in WINDOWS:
        taps = [0]
        for doubling in doublings_for(window, may_overlap=may_overlap):
            taps = [offset + tap for offset in doubling.windows for tap in taps] + list(doubling.taps)
        assert_is_window(taps, window, may_overlap)


def test_work_grows_as_the_logarithm_of_the_window():
    assert sum(doubling.terms for doubling in doublings_for(1_000_003, may_overlap=False)) <= 60
