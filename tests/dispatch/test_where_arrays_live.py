"""Under a Mac's placement, small arrays live on the CPU and large ones on the GPU. That must neither show nor cost."""

import gc
import pickle
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.children import needs_emulator
from support.compare import CPU, GPU

import metalsafe
from metalsafe.backend import copies, memory
from metalsafe.compat.arrays import placement_of, sharding_of

pytestmark = [needs_emulator, pytest.mark.engine, pytest.mark.filterwarnings("ignore::metalsafe.FallbackWarning")]
SIDE = 520  # just over a megabyte
LARGE = np.random.default_rng(0).normal(size=(SIDE, SIDE)).astype(np.float32) / SIDE
SMALL = LARGE[:200, :200].copy()


@pytest.fixture(autouse=True, scope="module")
def _as_on_a_mac(tmp_path_factory):
    from metalsafe.emulator import clock

    with (
        clock.running(clock.MACHINES["nimble"], virtual=True),
        metalsafe.configure(placement="auto", cache_dir=tmp_path_factory.mktemp("store")),
    ):
        metalsafe.enable()
        yield
        metalsafe.disable()


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@jax.jit
def heavy(w, b):
    return jnp.tanh(w @ w @ w + b)


def split(w):
    return w @ w @ w * jnp.linalg.eigvals(w[:2, :2]).real.max()


def bias():
    array = jnp.zeros(SIDE) + 1
    assert array.devices() == {CPU}
    return array


def held(name="bytes_held_twice"):
    return metalsafe.stats()["memory"][name]


def in_all():
    return held("gpu_bytes") + held("cpu_bytes")


LIKE = {
    "device_put": lambda x, like: jax.device_put(x, like.sharding),
    "device": lambda x, like: jax.device_put(x, like.device),
    "asarray": lambda x, like: jnp.asarray(x, device=like.sharding),
    "from the named CPU": lambda x, like: jax.device_put(jax.device_put(x, CPU), like.sharding),
    "zeros": lambda x, like: jnp.zeros(x.shape, device=like.sharding) + x,
    "callback": lambda x, like: jax.make_array_from_callback(x.shape, like.sharding, lambda index: x[index]),
    "shards": lambda x, like: jax.make_array_from_single_device_arrays(
        x.shape, like.sharding, [jax.device_put(x, CPU)]
    ),
    "out_shardings": lambda x, like: jax.jit(lambda x: x, out_shardings=like.sharding)(x),
    "constraint": lambda x, like: jax.jit(lambda x: lax.with_sharding_constraint(x, like.sharding))(x),
    "pickle": lambda x, like: pickle.loads(pickle.dumps(jax.device_put(x, like.sharding))),
}


@pytest.mark.parametrize("way", LIKE)
def test_an_array_made_like_a_small_one_pins_nothing(way):
    b = bias()
    expected = heavy(jnp.asarray(LARGE), b)
    result = heavy(LIKE[way](LARGE, b), LIKE[way](np.asarray(b), b))
    assert result.devices() == expected.devices() == {GPU}
    np.testing.assert_array_equal(result, expected)


def test_the_cpu_by_name_still_keeps_a_call_there():
    w, b = jnp.asarray(LARGE), bias()
    for sharding, device in [(b.sharding, GPU), (sharding_of(CPU), CPU), (b.sharding, GPU)]:
        assert heavy(w, jnp.asarray(np.asarray(b), device=sharding)).devices() == {device}
        compiled = heavy.lower(w, jax.ShapeDtypeStruct(b.shape, b.dtype, sharding=sharding)).compile()
        assert compiled(w, b).devices() == {device}
    with jax.default_device(CPU):
        mine = jnp.zeros(3) + 1
    assert mine.device == CPU


def test_arrays_committed_to_both_devices_can_be_mixed():
    w, b = jax.device_put(LARGE, GPU), jax.device_put(bias(), *bias().devices())
    for _ in range(3):
        np.testing.assert_array_equal(heavy(w, b), heavy(jnp.asarray(LARGE), bias()))
    np.testing.assert_array_equal(w[0] + b, LARGE[0] + 1)
    assert jax.jit(lambda b: lax.with_sharding_constraint(b * 2, w.sharding))(b).devices() == {GPU}


def test_a_restored_state_is_compiled_once():
    step = jax.jit(lambda w, b: (w @ w, b + 1))
    state = [jax.device_put(np.asarray(x), x.sharding) for x in (jnp.asarray(LARGE), bias())]
    before = metalsafe.stats()["programs"]
    for _ in range(3):
        state = step(*state)
    assert metalsafe.stats()["programs"] == before + 1 and all(placement_of(x)[1] for x in state)


def test_shardings_reused_in_jit_are_those_of_the_results():
    w, b = heavy(LARGE, bias()), bias()
    shardings = w.sharding, b.sharding
    step = jax.jit(lambda w, b: (w @ w, b + 1), in_shardings=shardings, out_shardings=shardings)
    for _ in range(3):
        w, b = step(w, b)
    assert (w.sharding, b.sharding, b[0]) == (*shardings, 4)


def test_the_shardings_of_a_compiled_program_pin_nothing():
    compiled = jax.jit(lambda b: b * 2).lower(bias()).compile()
    for sharding in (compiled.input_shardings[0][0], compiled.output_shardings, compiled(bias()).sharding):
        assert heavy(LARGE, jax.device_put(np.ones(SIDE, np.float32), sharding)).devices() == {GPU}
    assert compiled(jax.device_put(bias(), GPU))[0] == 2


def test_keys_are_restored_by_their_sharding():
    key = jax.random.fold_in(jax.random.key(0), 1)
    restored = jax.random.wrap_key_data(jax.device_put(np.asarray(jax.random.key_data(key)), key.sharding))
    for each in (restored, jax.device_put(key, key.sharding)):
        assert not placement_of(jax.random.key_data(each))[1] and each == key


def test_a_shard_is_taken_from_either_device():
    assert jax.make_array_from_single_device_arrays((SIDE,), sharding_of(GPU), [bias()]).devices() == {GPU}
    with pytest.raises((ValueError, RuntimeError)):
        jax.make_array_from_single_device_arrays((3,), sharding_of(GPU), [bias()])


def test_live_arrays_lists_those_on_both_devices_but_not_the_named_cpus():
    arrays = bias(), jnp.asarray(LARGE), jax.device_put(SMALL, CPU)
    assert [any(x is array for x in jax.live_arrays()) for array in arrays] == [True, True, False]


@pytest.mark.parametrize("function", [lambda w: w @ w @ w, split], ids=["checked", "plan"])
def test_no_tracing_refuses_only_tracing(function):
    step = jax.jit(lambda w: function(w), donate_argnums=0)
    w, other = step(jnp.asarray(SMALL)), jnp.asarray(SMALL[:4, :4])
    with jax.no_tracing(True):
        for _ in range(4):
            w = step(w)
        with pytest.raises(RuntimeError, match="no_tracing"):
            step(other)


@pytest.mark.parametrize("function", [lambda w: w @ w @ w, split, lambda w: w + 1], ids=["gpu", "plan", "cpu"])
@pytest.mark.parametrize("device", [None, GPU])
def test_a_donated_argument_is_deleted_wherever_it_is(function, device):
    step = jax.jit(lambda w: function(w), donate_argnums=0)
    for _ in range(3):
        w = jax.device_put(SMALL.copy(), device)
        step(w)
        assert w.is_deleted()


@pytest.mark.parametrize("load", [jnp.array, jnp.asarray, lambda x: jnp.array(x.T, jnp.int32), jnp.zeros_like])
def test_a_large_array_starts_on_the_gpu(load):
    assert load(LARGE).devices() == {GPU} and load(SMALL[:4]).devices() == {CPU}


@pytest.mark.parametrize("function", [lambda w: w @ w @ w, split], ids=["gpu", "plan"])
def test_programs_share_one_copy_which_goes_with_the_array(function, no_collector):
    w, before = jnp.asarray(SMALL), held()
    model = jax.jit(lambda w, x: (x @ function(w)).sum())
    for rows in (3, 4, 5):
        model(w, np.ones((rows, 200), np.float32))
    assert held() - before == w.nbytes
    total = in_all()
    w.delete()
    assert held() == before and total - in_all() == 2 * w.nbytes
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        model(w, np.ones((3, 200), np.float32))


def on_the_cpu(array):
    with jax.default_device(CPU):
        return jnp.asarray(array)


def test_a_large_array_is_held_twice_only_if_it_crosses_twice():
    w, b, before = on_the_cpu(LARGE), np.ones(SIDE, np.float32), held()
    heavy(w, b)
    assert held() == before
    heavy(w, b)
    assert held() == before + w.nbytes
    del w
    assert held() == before


def test_a_constant_is_shared_by_the_programs_that_close_over_it():
    weights = [on_the_cpu(LARGE * scale) for scale in (1, 2, 3, 4)]
    model, before = jax.jit(lambda x: sum(x @ w @ w for w in weights).sum()), in_all()
    for rows in (60, 61, 62):
        model(np.ones((rows, SIDE), np.float32))
    assert 0 < in_all() - before <= 4 * LARGE.nbytes


def test_copies_keep_to_their_budget_and_survive_being_deleted(monkeypatch):
    monkeypatch.setattr(copies, "BUDGET", 2.5 * SMALL.nbytes / memory.installed_bytes())
    weights, model = [jnp.asarray(SMALL * k) for k in range(4)], jax.jit(lambda ws: sum(w @ w for w in ws))
    expected = np.asarray(model(weights))
    assert held() == 2 * SMALL.nbytes
    for array in jax.live_arrays(GPU.platform):
        if array.shape == SMALL.shape:
            array.delete()
    np.testing.assert_array_equal(model(weights), expected)


def test_a_program_that_may_not_fit_warns_before_it_runs_and_takes_the_room_of_copies(monkeypatch):
    w = jnp.asarray(SMALL)
    heavy(w, 1.0)
    assert held() >= w.nbytes
    monkeypatch.setattr(copies, "_needs", weakref.WeakKeyDictionary())
    monkeypatch.setattr(memory, "GPU_SHARE", 2 * LARGE.nbytes / memory.installed_bytes())
    with pytest.warns(RuntimeWarning, match=r"may need up to 3\.\d MB"):
        lowered = jax.jit(lambda w: w @ w @ w).lower(LARGE)
    assert held() == 0 and lowered
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert "may need up to" in metalsafe.explain(lambda w: w @ w @ w)(LARGE).advice


FREED = {
    "gpu": lambda w: w @ w @ w,
    "cpu": lambda w: w[:2] + 1,
    "plan": split,
    "complex": lambda w: jnp.exp(1j * (w @ w @ w)),
    "float8": lambda w: (w @ w @ w).astype(jnp.float8_e4m3fn),
    "loop": lambda w: lax.fori_loop(0, 2, lambda _, x: split(x), w),
}


@pytest.mark.parametrize("kind", FREED)
def test_nothing_waits_for_the_cycle_collector(kind, no_collector):
    function, before = jax.jit(lambda w: FREED[kind](w)), in_all()
    for _ in range(3):
        w = jnp.asarray(SMALL)
        arrays = [weakref.ref(w), weakref.ref(function(w).block_until_ready())]
        del w
        assert [array() for array in arrays] == [None, None]
        assert in_all() - before < 1000


def test_explain_and_the_summary_tell_of_copies():
    explain, w = metalsafe.explain(lambda w: w @ w @ w), jnp.asarray(SMALL)
    assert explain(w).headline.endswith("160 kB of arguments are copied")
    assert explain(jnp.asarray(LARGE)).headline.endswith("nothing crosses")
    assert "of them held twice" in repr(metalsafe.summary())


def test_an_argument_that_is_not_read_is_not_copied():
    w, before = jnp.asarray(LARGE), metalsafe.stats()["memory"]["cpu_bytes"]
    function = jax.jit(lambda w, b: b * 2)
    for _ in range(3):
        function(w, bias())
    assert held("cpu_bytes") <= before
