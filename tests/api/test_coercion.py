"""Nothing is dropped from an input: a mask is honoured, and other meaning is refused by name."""

import numpy as np
import pytest

import poolkit as pk

VALUES, HIDDEN = [1.0, -9999.0, 3.0, 5.0], [False, True, False, False]


@pytest.fixture
def netcdf(tmp_path):
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "rain.nc", "w") as file:
        file.createDimension("time", 4)

        def variable(values):
            rain = file.createVariable(f"rain{len(file.variables)}", "f8", ("time",), fill_value=-9999)
            rain.units = "mm"
            rain[:] = values
            return rain

        yield variable


class WithMask:
    mask = np.array(HIDDEN)

    def __array__(self, dtype=None, copy=None):
        return np.array(VALUES)


CARRIERS = {
    "netCDF4": lambda netcdf: netcdf(VALUES),
    "list": lambda _: [1.0, np.ma.masked, 3.0, 5.0],
    "astropy": lambda _: pytest.importorskip("astropy.utils.masked").Masked(np.array(VALUES), HIDDEN),
    "astropy column": lambda _: pytest.importorskip("astropy.table").MaskedColumn(VALUES, mask=HIDDEN),
    "astropy image": lambda _: pytest.importorskip("astropy.nddata").NDDataArray(VALUES, mask=HIDDEN),
    "polars": lambda _: pytest.importorskip("polars").Series([1, None, 3, 5]),
    "any": lambda _: WithMask(),
}


@pytest.mark.parametrize("carrier", CARRIERS)
def test_a_mask_is_honoured_whatever_carries_it(carrier, netcdf):
    x = CARRIERS[carrier](netcdf)
    assert pk.avg_pool(x, 2).tolist() == [1, 4]
    assert pk.min_pool(x, 1).tolist() == [1, None, 3, 5]
    assert pk.vjp(pk.sum_pool, x, 2)[1](np.ones(2)).tolist() == [1, 0, 1, 1]
    assert pk.vjp(pk.sum_pool, np.ones(4), 1)[1](x).tolist() == [1, 0, 3, 5]
    with pytest.raises(TypeError, match="mask would be lost"):
        pk.scatter(np.zeros(4), [0, 1, 2, 3], x)
    with pytest.raises(TypeError, match="mask would be lost"):
        pk.max_pool(np.ones(4), 1, post=[pk.post.add(x)])


def test_a_variable_with_nothing_missing_is_a_plain_array(netcdf):
    assert pk.gather(netcdf([1, 2, 3, 5]), [3]).tolist() == [5]


def test_masks_inside_nested_lists():
    rows = [np.ma.MaskedArray([1, -9999], [False, True]), [3, 4]]
    assert pk.avg_pool(rows, axes=0, keepdims=False).tolist() == [2, 4]
    assert pk.avg_pool([(rows[0],), [rows[1]]], axes=(0, 1), keepdims=False).tolist() == [2, 4]


def test_nulls_leave_wide_integers_exact():
    column = pytest.importorskip("polars").Series([2**60 + 1, None])
    assert pk.max_pool(column, 2).tolist() == [2**60 + 1]


@pytest.fixture(params=["astropy", "pint"])
def metres(request):
    if request.param == "pint":
        return lambda values: pytest.importorskip("pint").Quantity(np.array(values), "m")
    return lambda values: np.array(values) * pytest.importorskip("astropy.units").m


def test_units_are_refused_in_every_argument(metres):
    table = metres([1000.0])
    for call in (
        lambda: pk.scatter(table, [0], [500.0]),
        lambda: pk.scatter(np.ones(1), [0], metres([500.0])),
        lambda: pk.gather_pool(np.ones(1), [[0]], weights=metres([[2.0]])),
        lambda: pk.avg_pool(table, 1),
        lambda: pk.avg_pool([table, table], (2, 1)),
        lambda: pk.avg_pool(np.ones(1), 1, out=table),
        lambda: pk.avg_pool(np.ones(1), 1, post=[pk.post.add(metres(1.0))]),
        lambda: pk.avg_pool(np.ones(1), 1, post=[pk.post.relu(metres(1.0))]),
        lambda: pk.avg_pool(np.ones(1), 1, fill=metres(1.0)),
    ):
        with pytest.raises(TypeError, match="unit"):
            call()
    assert table[0] == metres(1000.0)


def test_a_masked_constant_is_refused():
    with pytest.raises(TypeError, match="mask"):
        pk.avg_pool(np.ones(1), 1, fill=np.ma.masked)


def test_a_sparse_matrix_is_refused_by_name():
    sparse = pytest.importorskip("scipy.sparse")
    for matrix in (sparse.csr_matrix(np.eye(2)), sparse.coo_array(np.eye(2))):
        for call in (pk.max_pool, pk.gather, lambda x, ids: pk.scatter(x, ids, 1)):
            with pytest.raises(TypeError, match=f"sparse.*{type(matrix).__name__}"):
                call(matrix, (1, 1))
