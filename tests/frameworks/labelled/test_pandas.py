import numpy as np
import pytest

import poolkit as pk

pd = pytest.importorskip("pandas")

TRAILING = {"stride": 1, "padding": "causal", "skipna": True, "min_count": 2}


@pytest.fixture
def frame():
    days = pd.date_range("2030-03-28", periods=6, tz="Europe/Paris", name="day")
    columns = {
        "a": [1.0, np.nan, 4, 2, 8, 5],
        "n": [3, 1, 4, 1, 5, 2**60 + 1],
        "gaps": pd.array([None, None, 7, None, 2, 9], "Int16"),
        "b": [6.0, 5, 4, 3, 2, 1],
    }
    frame = pd.DataFrame(columns, days)
    frame.attrs["source"] = "survey"
    return frame


@pytest.mark.parametrize(
    ("pool", "method", "options"),
    [(pk.avg_pool, "mean", {}), (pk.std_pool, "std", {"ddof": 1}), (pk.median_pool, "median", {})],
)
def test_results_equal_rolling(frame, pool, method, options):
    for x in (frame[["a", "b"]], frame.a):
        found, expected = pool(x, 3, **TRAILING, **options), getattr(x.rolling(3, min_periods=2), method)()
        (pd.testing.assert_frame_equal if x.ndim == 2 else pd.testing.assert_series_equal)(found, expected)
        assert found.attrs == {"source": "survey"}


def test_each_column_keeps_its_type_and_na_is_left_out(frame):
    expected = frame.groupby(np.arange(6) // 2).max()
    expected.index = frame.index.to_series().groupby(np.arange(6) // 2).mean()
    pd.testing.assert_frame_equal(pk.max_pool(frame, 2, skipna=True), expected, check_exact=True)
    assert pk.avg_pool(frame.gaps, 2).tolist() == [pd.NA, 7, 5.5]
    flags = pd.Series([True, None, False, None], dtype="boolean")
    assert pk.min_pool(flags, 2).array.equals(pd.array([True, False], "boolean"))


def test_labels_without_a_mean_give_their_first():
    for index in (
        pd.Index(list("abcd")),
        pd.period_range("2030", periods=4, freq="M"),
        pd.CategoricalIndex([4, 3, 2, 1]),
    ):
        assert pk.sum_pool(pd.Series([1, 2, 3, 4], index), 2).index.equals(index[::2])
    assert pk.sum_pool(pd.Series([1, 2, 3, 4]), 2).index.tolist() == [0.5, 2.5]


def test_whole_axes_and_columns(frame):
    floats = frame[["a", "b"]]
    pd.testing.assert_series_equal(pk.avg_pool(floats, keepdims=False, skipna=True), floats.mean())
    pd.testing.assert_series_equal(
        pk.max_pool(floats, axes="columns", keepdims=False, skipna=True), floats.max(axis=1)
    )
    assert pk.sum_pool(frame.gaps, keepdims=False) == 18
    assert pk.sum_pool(floats, (3, 2), skipna=True).to_dict("list") == {"a": [20, 21]}


def test_where_aligns_by_label(frame):
    keep = (frame.b > 1)[::-1]
    assert pk.sum_pool(frame, 6, where=keep, skipna=True).iloc[0].tolist() == [15, 14, 9, 20]
    small = (frame < 5).iloc[:, ::-1]
    assert pk.sum_pool(frame, 6, where=small).iloc[0].tolist() == [7, 9, 2, 10]
    with pytest.raises(ValueError, match="where has no label"):
        pk.sum_pool(frame, 2, where=keep[1:])


def test_tables(frame):
    plain = frame.drop(columns="gaps")
    pd.testing.assert_frame_equal(pk.gather(plain, [4, 0, 4]), plain.iloc[[4, 0, 4]])
    shop = (frame.n % 2).rename("shop")
    pd.testing.assert_frame_equal(pk.segment_pool(plain, shop[::-1], skipna=True), plain.groupby(shop).sum())
    assert pk.segment_pool(frame.b.to_numpy(), shop).tolist() == [4, 17]


def test_what_would_lose_its_meaning_is_refused(frame):
    for dtype in ("category", "Sparse[float]"):
        with pytest.raises(TypeError, match=dtype[:6]):
            pk.avg_pool(frame.b.astype(dtype), 2)
    with pytest.raises(TypeError, match="to_numpy"):
        pk.vjp(pk.max_pool, frame.b, 2)
