import gc

import numpy as np
import pytest
from safety.processes import run_python

import poolkit as pk
from poolkit.backends.cpu.runtime import jit
from poolkit.dispatch.cache import forget_plans

jnp = pytest.importorskip("jax.numpy")

import jax  # noqa: E402

TABLE = np.array([[1, -2], [3, -4], [5, -6]], np.float32)


def pairs(x):
    return pk.max_pool(x, 2)


def test_a_compiled_program_calls_the_handler_and_not_python():
    text = jax.jit(jax.grad(lambda x: pairs(x).sum())).lower(jnp.ones(8)).as_text()
    assert text.count("@poolkit_run") == 2
    assert "callback" not in text


def test_concrete_arrays_run_without_xla_and_stay_jax_arrays():
    values, indices = pk.max_pool(jnp.array([1, 4, 3, 2], jnp.bfloat16), 2, return_indices=True)
    assert isinstance(values, jax.Array)
    assert (values.dtype, values.tolist(), indices.tolist()) == (jnp.bfloat16, [4, 3], [1, 2])
    table = jnp.zeros(3)
    assert pk.scatter(table, [2, 2], 1.0).tolist() == [0, 0, 2]
    assert table.tolist() == [0, 0, 0]
    with pytest.raises(IndexError, match=r"ids\[0\] is 3"):
        pk.gather(table, [3])


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("x64", [False, True])
def test_64_bit_results_follow_the_jax_setting(wrap, x64):
    def calls(x):
        bags = pk.gather_pool(x, [0, 1, 3], [0, 2, 2, 3], "max", return_indices=True)
        return pk.sum_pool(x, 2), pk.max_pool(x, 2, return_indices=True)[1], bags[1]

    with jax.enable_x64(x64):
        results = wrap(calls)(jnp.array([1, 4, 3, 2], jnp.int8))
    assert [each.tolist() for each in results] == [[5, 5], [1, 2], [1, -1, 3]]
    assert {each.dtype for each in results} == {np.dtype("int64" if x64 else "int32")}


def test_a_huge_id_does_not_wrap_round_to_a_good_one():
    assert pk.gather(jnp.ones(3), np.array([2**32, 1]), invalid="skip").tolist() == [0, 1]


def test_bad_ids_and_offsets_are_reported_at_run_time():
    gather = jax.jit(pk.gather)
    with pytest.raises(Exception, match=r"IndexError: ids\[1\] is 3, outside \[0, 3\)"):
        gather(TABLE, jnp.array([0, 3])).block_until_ready()
    assert gather(TABLE, jnp.array([0, 2])).tolist() == [[1, -2], [5, -6]]
    with pytest.raises(Exception, match=r"ids\[0\] is -1"):
        jax.jit(pk.scatter)(TABLE, jnp.array([-1]), TABLE[:1]).block_until_ready()
    with pytest.raises(Exception, match=r"ValueError: offsets\[1\] is 9"):
        jax.jit(pk.gather_pool)(TABLE, jnp.arange(3), jnp.array([0, 9, 1, 3])).block_until_ready()
    each = jax.vmap(lambda offsets: pk.gather_pool(TABLE, jnp.arange(3), offsets))
    with pytest.raises(Exception, match="offsets"):
        each(jnp.array([[0, 1, 2], [0, 1, 3]])).block_until_ready()


def test_a_donated_table_is_updated_in_place_and_any_other_is_left_alone():
    def update(table):
        return pk.scatter(table, [1], 1.0)

    table = jnp.zeros(4)
    assert jax.jit(update)(table).tolist() == [0, 1, 0, 0]
    assert not table.any()
    donated = jnp.zeros(4) + 0
    address = donated.unsafe_buffer_pointer()
    assert jax.jit(update, donate_argnums=0)(donated).unsafe_buffer_pointer() == address


def test_empty_arrays():
    assert jax.jit(lambda x: pk.max_pool(x, (2, 2)))(jnp.zeros((0, 4, 4))).shape == (0, 2, 2)
    assert jax.jit(pk.scatter)(TABLE, jnp.zeros(0, int), TABLE[:0]).tolist() == TABLE.tolist()


def test_out_is_refused():
    with pytest.raises(TypeError, match="immutable"):
        pk.max_pool(jnp.ones(4), 2, out=jnp.ones(2))
    with pytest.raises(TypeError, match="immutable"):
        pk.gather(jnp.ones(4), [0], out=jnp.ones(1), accumulate=True)


def test_a_device_without_a_handler_is_named():
    with pytest.raises(NotImplementedError, match=r"CPU only.*cuda"):
        jax.jit(pairs).trace(jnp.ones(4)).lower(lowering_platforms=("cuda",))


def test_the_back_end_chosen_while_tracing_is_used():
    with pk.use_backend("reference"):
        lowered = jax.jit(lambda x: pk.scatter(x, [0], pairs(x)[:1])).lower(jnp.ones(4))
    assert "poolkit_run" not in lowered.as_text()
    assert lowered.compile()(jnp.arange(4.0)).tolist() == [1, 1, 2, 3]


def test_a_program_keeps_its_kernels_when_every_cache_is_dropped():
    compiled = jax.jit(lambda x: pk.min_pool(x, 3)).lower(jnp.ones(6)).compile()
    forget_plans()
    jit._kernels.clear()
    jax.clear_caches()
    gc.collect()
    pk.sum_pool(np.ones(6, np.float32), 3)  # loading a kernel unloads those that nothing holds
    assert compiled(jnp.arange(6.0)).tolist() == [0, 3]


def test_another_process_reuses_the_persistent_cache_and_refuses_a_program_it_never_lowered(tmp_path):
    start = f"""
import pathlib, jax, jax.numpy as jnp, numpy as np, poolkit as pk
folder = pathlib.Path({str(tmp_path)!r})
jax.config.update("jax_compilation_cache_dir", str(folder / "cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("/cache_hits")))
x = np.arange(6, dtype=np.float32)
assert jax.jit(lambda x: pk.max_pool(x, 2))(x).tolist() == [1, 3, 5]
"""
    run_python(
        start
        + """
checks = [jax.export.DisabledSafetyCheck.custom_call("poolkit_run")]
exported = jax.export.export(jax.jit(lambda x: pk.max_pool(x, 3)), disabled_checks=checks)(x)
(folder / "exported").write_bytes(exported.serialize())
"""
    )
    run_python(
        start
        + """
assert any(hits)
loaded = jax.export.deserialize(bytearray((folder / "exported").read_bytes()))
try:
    loaded.call(x).block_until_ready()
except Exception as error:
    assert "another process" in str(error), error
else:
    raise AssertionError("ran without kernels")
jax.jit(lambda x: pk.max_pool(x, 3)).lower(x)
assert loaded.call(x).tolist() == [2, 5]
"""
    )


def test_several_devices():
    run_python("""
import jax, jax.numpy as jnp, numpy as np, poolkit as pk
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
jax.config.update("jax_num_cpu_devices", 2)
x = np.arange(16, dtype=np.float32).reshape(4, 4)
second = jax.devices()[1]
assert pk.max_pool(jax.device_put(x, second), (2, 2)).devices() == {second}
for kind in (AxisType.Explicit, AxisType.Auto):
    mesh = jax.make_mesh((2,), ("rows",), (kind,))
    sharded = jax.device_put(x, NamedSharding(mesh, P("rows")))
    assert pk.max_pool(sharded, (4, 2)).tolist() == [[13, 15]]
lookup = jax.shard_map(pk.gather, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P("rows"))
gradient = jax.jit(jax.grad(lambda table: lookup(table, jnp.array([0, 3, 3, 1])).sum()))(x)
assert np.asarray(gradient)[:, 0].tolist() == [1, 1, 0, 2]
""")


def test_derivatives_are_sharded_like_their_arguments():
    run_python("import frameworks.jax.sharded_checks")
