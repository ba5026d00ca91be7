"""`metalsafe.scan`, and the index trick that macOS 14 needs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.children import ON_A_MAC, needs_emulator, run_on_gpu, write_script
from support.compare import CPU, assert_equal, assert_same_on_gpu, programs_compiled, rules_fired

import metalsafe
from metalsafe.rewrites.samples import floats, ints
from metalsafe.system.installation import macos_version

pytestmark = pytest.mark.engine
XS = {
    "rows": floats(7, 3),
    "counts": (ints(7, below=2**31 - 1), ints(7, 2) > 4),
    "nothing": np.zeros((7, 0), np.float32),
}


def step(carry, x):
    total, count = carry
    return (0.5 * total + x["rows"], count ^ x["counts"][0]), {"total": total, "flags": ~x["counts"][1], "same": x}


@pytest.fixture(params=[14, 15])
def macos(request, monkeypatch):
    if ON_A_MAC and (request.param == 14) != (macos_version() < (15, 0)):
        pytest.skip("the other macOS's program could crash this one")
    if not ON_A_MAC:
        monkeypatch.setattr("platform.mac_ver", lambda: (f"{request.param}.5", ("", "", ""), "arm64"))
    jax.clear_caches()
    yield request.param
    jax.clear_caches()


@pytest.mark.parametrize(
    "options", [{}, {"reverse": True, "length": 7}, {"unroll": 3}, {"unroll": 2, "reverse": True}, {"unroll": True}]
)
def test_equals_lax_scan(macos, options):
    init = (np.zeros(3, np.float32), 5)
    with jax.default_device(CPU):
        expected = lax.scan(step, init, XS, **options)
    assert_equal(metalsafe.scan(step, init, XS, **options), expected)


def test_the_index_trick_is_used_only_where_it_is_needed(macos):
    assert ("scan_by_index" in rules_fired(lambda xs: lax.map(jnp.sin, xs), floats(4, 3))) == (macos == 14)


def test_keys_and_gradients(macos):
    def loss(weights, xs, seed):
        def noisy(carry, inputs):
            return jnp.tanh(carry @ weights + inputs[0]) + jax.random.normal(inputs[1], (3,)), carry.sum()

        return metalsafe.scan(noisy, jnp.ones(3), (xs, jax.random.split(jax.random.key(seed), 5)))[1].sum()

    assert_same_on_gpu(jax.value_and_grad(loss, (0, 1)), floats(3, 3) / 3, floats(5, 3), 11)


def test_no_xs_and_no_steps():
    assert_equal(
        metalsafe.scan(lambda c, _: (c + 1, c), np.int32(0), length=3), (np.int32(3), np.arange(3, dtype=np.int32))
    )
    carry, ys = metalsafe.scan(lambda c, x: (c + x, x), np.float32(2), np.zeros(0, np.float32))
    assert (carry, ys.shape) == (2, (0,))


def test_an_eager_call_compiles_once():
    def body(total, x):
        return total + x, total

    metalsafe.scan(body, 0.0, floats(4))
    before = programs_compiled()
    assert metalsafe.scan(body, 1.0, np.ones(4, np.float32))[0] == 5
    assert programs_compiled() == before


def test_a_body_may_close_over_a_tracer():
    def total(scale):
        return metalsafe.scan(lambda c, x: (c + scale * x, None), 0.0, np.arange(4.0, dtype=np.float32))[0]

    assert jax.grad(total)(2.0) == 6
    assert jax.vmap(total)(np.array([1.0, 2.0], np.float32)).tolist() == [6, 12]


def test_errors_are_those_of_lax_scan():
    with pytest.raises(ValueError, match="length"):
        metalsafe.scan(step, None, XS, length=3)
    with pytest.raises(TypeError, match="carry"):
        metalsafe.scan(lambda c, x: (jnp.zeros(2), x), 0.0, floats(3))
    with pytest.raises(TypeError, match="callable"):
        metalsafe.scan(None, 0.0, floats(3))


@needs_emulator
def test_survives_on_macos_14(tmp_path):
    script = write_script(
        tmp_path,
        """
        import jax, jax.numpy as jnp, metalsafe
        keys = metalsafe.jit(lambda: jax.random.split(jax.random.key(0), 3))()
        body = lambda total, x: (total + x[0].sum(), jax.random.bits(x[1]))
        run = lambda scan: [x.tolist() for x in scan(body, 0.0, (jnp.ones((3, 4, 2)), keys), reverse=True)]
        ours = run(metalsafe.scan)
        with jax.default_device(jax.devices("cpu")[0]):
            print(ours == run(jax.lax.scan), flush=True)
        run(jax.lax.scan)
        """,
    )
    run = run_on_gpu(script, "--plain", "--macos=14", cwd=tmp_path, METALSAFE_FALLBACK="error")
    assert (run.stdout, run.returncode) == ("True\n", 3), run.stderr
    assert "jax#20750" in run.stderr
