"""The plans for building windows, run on lists of tap numbers in place of data."""

import pytest

from poolkit.backends.cpu.window.separable.doubling import doublings_for, fused_stages_for, reach_of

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


@pytest.mark.parametrize("may_overlap", [False, True])
@pytest.mark.parametrize(("step", "lanes"), [(1, 4), (1, 32), (3, 16), (6, 8), (16, 8)])
def test_fused_doubling_meets_every_tap_in_order(step, lanes, may_overlap):
    for window in WINDOWS:
        stages = fused_stages_for(window, step, lanes, may_overlap=may_overlap)
        ages = [[0]]
        for terms in stages:
            ages.append([delay + age for source, delay in terms for age in ages[source]])
        assert reach_of(stages) == (window - 1) * step
        assert_is_window([window - 1 - age / step for age in ages[-1]], window, may_overlap)


def test_work_grows_as_the_logarithm_of_the_window():
    assert sum(doubling.terms for doubling in doublings_for(1_000_003, may_overlap=False)) <= 60
    assert sum(map(len, fused_stages_for(1_000_003, 1, 32, may_overlap=False))) <= 70
