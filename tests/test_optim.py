"""pk.optim on every back end, against worked values and a row-by-row loop in float64."""

import ml_dtypes
import numpy as np
import pytest

import poolkit as pk

MAKERS = {
    "sgd": lambda table: pk.optim.SGD(table, 0.05),
    "adagrad": lambda table: pk.optim.Adagrad(table, 0.05, 1e-3),
    "rowwise": lambda table: pk.optim.Adagrad(table, 0.05, 1e-3, rowwise=True),
    "adam": lambda table: pk.optim.Adam(table, 0.05, (0.8, 0.9), 1e-3),
}
each_rule = pytest.mark.parametrize("rule", MAKERS)


def by_hand(rule, table, batches):
    table = table.astype(float)
    first, second = np.zeros_like(table), np.zeros_like(table)
    for step, (ids, grads) in enumerate(batches, 1):
        for row in set(ids.tolist()):
            g = grads[ids == row].astype(float).sum(0)
            if rule == "adam":
                first[row], second[row] = 0.8 * first[row] + 0.2 * g, 0.9 * second[row] + 0.1 * g * g
                g = first[row] / (np.sqrt(second[row]) + 1e-3) * np.sqrt(1 - 0.9**step) / (1 - 0.8**step)
            elif rule != "sgd":
                second[row] += g * g if rule == "adagrad" else np.mean(g * g)
                g = g / (np.sqrt(second[row]) + 1e-3)
            table[row] -= 0.05 * g
    return table


def batches_of(rows, width, counts, dtype="float32"):
    """Row 0 is frequent, and the last is never named. Quarters add up exactly in any order."""
    random = np.random.default_rng(rows)
    for count in counts:
        ids = random.integers(0, rows - 1, count) * (random.random(count) < 0.7)
        yield ids, (random.integers(-8, 9, (count, *width)) / 4).astype(dtype)


def table_of(rows, width, dtype="float32"):
    return np.random.default_rng(0).standard_normal((rows, *width)).astype(dtype)


def snapshot(optimiser):
    return [array.tobytes() for array in (optimiser.table, *optimiser.state.values())], optimiser.steps


def test_worked_values(backend):
    table = np.ones((3, 2), np.float32)
    optimiser = pk.optim.Adagrad(table, lr=0.5, eps=0, rowwise=True)
    optimiser.step(np.array([2, 2]), np.array([[3, 2], [4, -1]], np.float32))  # g is (7, 1)
    assert optimiser.state["sum"].tolist() == [[0], [0], [25]]
    np.testing.assert_allclose(table, [[1, 1], [1, 1], [0.3, 0.9]], rtol=1e-6)


@each_rule
def test_steps_follow_the_rule_and_leave_other_rows_alone(rule, kernel_backend):
    table, batches = table_of(3000, (20,)), [*batches_of(3000, (20,), (700, 0, 650))]
    expected, last, optimiser = by_hand(rule, table, batches), table[-1].copy(), MAKERS[rule](table)
    for batch in batches:
        optimiser.step(*batch)
    np.testing.assert_allclose(table, expected, rtol=1e-5, atol=1e-5)
    assert table[-1].tobytes() == last.tobytes()


@pytest.mark.parametrize("rule", ["rowwise", "adam"])
@pytest.mark.parametrize(("width", "order"), [((), "C"), ((2051,), "C"), ((70,), "F")])
def test_any_width_and_layout(rule, width, order):
    table, batches = table_of(40, width).copy(order), [*batches_of(40, width, (30, 50))]
    expected, optimiser = by_hand(rule, table, batches), MAKERS[rule](table)
    for ids, grads in batches:
        optimiser.step(ids, grads.copy(order))
    np.testing.assert_allclose(table, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("rule", "dtype"), [("adagrad", ml_dtypes.bfloat16), ("rowwise", np.float16)])
def test_a_16_bit_table_has_float32_state_and_is_rounded_once(rule, dtype, backend):
    narrow, (batch,) = table_of(50, (16,), dtype), batches_of(50, (16,), [300], dtype)
    optimisers = MAKERS[rule](narrow), MAKERS[rule](wide := narrow.astype(np.float32))
    optimisers[0].step(*batch)
    with pk.use_backend("reference"):
        optimisers[1].step(*batch)
    np.testing.assert_allclose(optimisers[0].state["sum"], optimisers[1].state["sum"], 1e-6, strict=True)
    np.testing.assert_allclose(narrow.astype(np.float32), wide, float(ml_dtypes.finfo(dtype).eps) / 2, 1e-6)


def test_bags_weights_and_skipped_ids(backend):
    table, grads = table_of(9, (4,)), table_of(3, (4,))
    ids, offsets, weights = (
        np.array([1, 99, 4, 1, 7]),
        np.array([0, 3, 3, 5]),
        np.arange(1, 6, dtype="float32"),
    )
    rows = (grads[[0, 0, 0, 2, 2]] * weights[:, None])[ids < 9]
    expected = by_hand("adam", table, [(ids[ids < 9], rows)])
    MAKERS["adam"](table).step(ids, grads, offsets=offsets, weights=weights, invalid="skip")
    np.testing.assert_allclose(table, expected, rtol=1e-5)


@pytest.mark.parametrize("rule", ["rowwise", "adam"])
def test_a_bad_id_raises_before_anything_changes(rule, kernel_backend):
    for rows in (30, 3000):
        optimiser, (batch,) = MAKERS[rule](table_of(rows, (20,))), batches_of(rows, (20,), [700])
        optimiser.step(*batch)
        before, batch[0][-1] = snapshot(optimiser), rows
        with pytest.raises(IndexError, match=rf"ids\[699\] is {rows}"):
            optimiser.step(*batch)
        assert snapshot(optimiser) == before


@each_rule
def test_the_bits_do_not_depend_on_the_threads(rule):
    ids, _ = next(batches_of(50_000, (), [60_000]))
    found, usual = [], pk.get_num_threads()
    try:
        for threads in (1, 3):
            pk.set_num_threads(threads)
            optimiser = MAKERS[rule](table_of(50_000, (20,)))
            optimiser.step(ids, table_of(60_000, (20,)))
            found.append(snapshot(optimiser))
    finally:
        pk.set_num_threads(usual)
    assert found[0] == found[1]


@each_rule
def test_a_checkpoint_resumes_exactly_with_a_changing_rate(rule, tmp_path):
    def train(optimiser, batches):
        for batch in batches:
            optimiser.step(*batch)
            optimiser.lr *= 0.9

    batches, whole = [*batches_of(300, (20,), range(50, 60))], MAKERS[rule](table_of(300, (20,)))
    train(whole, batches[:5])
    resumed = MAKERS[rule](whole.table.copy())
    np.savez(tmp_path / "state.npz", **whole.state_dict())
    train(whole, batches[5:])
    with np.load(tmp_path / "state.npz") as saved:
        resumed.load_state_dict(saved)
    train(resumed, batches[5:])
    assert snapshot(resumed) == snapshot(whole)


def test_each_step_takes_its_own_rate():
    optimiser = pk.optim.SGD(np.zeros(1), 0.5)
    for optimiser.lr in (0.5, 0.25, 0, 3, 0.125):
        optimiser.step(np.array([0]), np.ones(1))
    assert optimiser.table.tolist() == [-3.875]


@pytest.mark.parametrize("chosen", ["opencl", "cpu"])
def test_state_lives_on_the_tables_device(chosen, require_backend):
    require_backend("opencl")
    import pyopencl as cl
    import pyopencl.array

    queue = cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))
    table, (batch,) = table_of(50, (16,)), batches_of(50, (16,), [300])
    optimiser = MAKERS["adagrad"](pyopencl.array.to_device(queue, table))
    with pk.use_backend(chosen):
        optimiser.step(*batch)
        optimiser.step(*batch)
    assert isinstance(optimiser.state["sum"], pyopencl.array.Array)
    np.testing.assert_allclose(optimiser.table.get(), by_hand("adagrad", table, [batch] * 2), 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pk.optim.SGD([[1.0]]), TypeError, "can be written to"),
        (lambda: pk.optim.SGD(np.ones((2, 2), int)), TypeError, "table holds int64"),
        (lambda: pk.optim.SGD(np.ones(2), -1), ValueError, "lr must be at least 0"),
        (lambda: pk.optim.Adam(np.ones(2), betas=(0.9, 1)), ValueError, "betas must be"),
        (lambda: pk.optim.Adagrad(np.ones((2, 2, 2)), rowwise=True), ValueError, "Reshape it"),
        (lambda: pk.optim.SGD(np.ones((2, 2))).step([0], [[1.0]]), ValueError, "grads has shape"),
        (lambda: pk.optim.SGD(np.broadcast_to(1.0, 1)).step([0], [1.0]), ValueError, "read-only"),
        (lambda: (a := pk.optim.Adagrad(np.ones(2))).step([0, 1], a.state["sum"]), ValueError, "overlaps"),
        (lambda: pk.optim.Adam(np.ones(2)).load_state_dict({"sum": 0}), ValueError, "saved state has"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
