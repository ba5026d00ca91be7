"""A silent defect that no rule knows never reaches the user, and rounding is never taken for one."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.children import needs_emulator
from support.compare import on_plain_cpu

import metalsafe
from metalsafe.guard import operations, paired_call

pytestmark = [pytest.mark.engine, needs_emulator, pytest.mark.usefixtures("rounding")]


def normal(*shape, seed=0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) / shape[-1] ** 0.5).astype(np.float32)


X, W = normal(64, 64) * 8, normal(64, 64, seed=1)


def run(function, *arguments, **defects):
    """The result, the operations that were blamed, and the checks."""
    from metalsafe.emulator import unknown

    before = {id(check) for check in metalsafe.reports.stats._checks}
    with unknown.corrupted(**defects), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = jax.tree.map(np.asarray, metalsafe.jit(lambda *x: function(*x))(*arguments))
    assert all("computed it wrongly" in str(x.message) for x in caught), [str(x.message) for x in caught]
    checks = [check for check in metalsafe.reports.stats._checks if id(check) not in before]
    return result, [x.message.operation for x in caught], checks


def small_step(w, b):
    gradient = jax.grad(lambda b: jnp.mean((X @ w + b) ** 2))(b)
    return b - 3e-4 * gradient


def chaotic(x):
    return lax.fori_loop(0, 300, lambda _, x: 3.1 * jnp.sin(x), x)


def late(x):
    return lax.while_loop(lambda s: s[0] < 200, lambda s: (s[0] + 1, s[1] + jnp.log(s[0] + x[0] ** 2 + 1)), (0, x[0]))[
        1
    ]


WRONG = {
    "function": (lambda x: jnp.exp(-abs(x @ W)) @ W, "exp", {"exponent": lambda y, x: jnp.where(x < -2, y * 0.98, y)}),
    "one_element": (lambda x: x @ W + 1, "dot_general", {"matmul": lambda y, *_: y.at[..., -1, -1].set(0)}),
    "small_beside_huge": (
        lambda x: jnp.cos(x) * jnp.logspace(-20, 20, 64, dtype=np.float32),
        "cos",
        {"cos": lambda y, _: y.at[0, 0].mul(1.01)},
    ),
    "low_bit": (lambda x: (x.view(np.uint32) ^ 77) + 1, "xor", {"bitwise_xor": lambda y, *_: y ^ 1}),
    "behind_a_small_step": (
        lambda x: small_step(W, x[0] / 8 + 1),
        "reduce_sum",
        {"reduction_sum": lambda y, *_: y / 2},
    ),
    "behind_an_argmax": (
        lambda x: jnp.argmax(x @ W / jnp.sqrt(x**2 + 0.5), 1),
        "sqrt",
        {"square_root": lambda y, x: jnp.where(x > 1, y * 1.3, y)},
    ),
    "nan": (lambda x: jnp.cos(x) + 1, "cos", {"cos": lambda y, x: jnp.where(x > 2, np.nan, y)}),
    "late_in_a_loop": (late, "log", {"logarithm": lambda y, x: jnp.where(x > 60, y + 1, y)}),
    "in_a_branch": (lambda x: lax.cond(x[0, 0] < 99, jnp.cos, jnp.sin, x), "cos", {"cos": lambda y, _: y * 1.001}),
    "bfloat16": (lambda x: jnp.cos(x.astype(jnp.bfloat16)) * 3, "cos", {"cos": lambda y, _: y * 0.75}),
    "complex": (lambda x: lax.complex(jnp.cos(x), x) * 1j, "cos", {"cos": lambda y, _: y * 1.001}),
}


@pytest.mark.parametrize("name", WRONG)
def test_the_first_call_is_right_and_only_the_fault_moves(name):
    function, operation, defects = WRONG[name]
    expected = jax.tree.map(np.asarray, on_plain_cpu(function, X))
    result, blamed, _ = run(function, X, **defects)
    assert blamed == [operation]
    np.testing.assert_allclose(
        result.astype(complex),
        expected.astype(complex),
        2e-6 if "step" in name else 1e-4,
        1e-5 * ("function" in name or "one" in name),
    )
    assert run(function, X)[1] == [], "the warning comes once"


def test_a_fault_is_found_where_chaos_hides_it_in_the_end_results():
    x = np.linspace(0.1, 3, 64, dtype=np.float32)
    result, blamed, _ = run(chaotic, x, sin=lambda y, _: y * 0.999)
    assert blamed == ["sin"]
    np.testing.assert_array_equal(result, on_plain_cpu(chaotic, x))


def test_operations_that_are_wrong_only_together_move_together(monkeypatch):
    from metalsafe.emulator import metal

    to_mps = metal.to_mps

    def fusing(module, macos):
        program = to_mps(module, macos)
        is_fused = '"mps.cos"' in program and '"mps.sin"' in program and "cosine" not in returned(module)
        return program.replace('"mps.sin"', '"mps.negative"') if is_fused else program

    def returned(module):
        (main,) = module.body.operations
        return " ".join(getattr(x.owner, "name", "") for x in [*main.entry_block.operations][-1].operands)

    monkeypatch.setattr(metal, "to_mps", fusing)
    result, blamed, _ = run(lambda x: jnp.sin(jnp.cos(x @ W)) @ W, X)
    assert blamed in (["cos"], ["sin"])
    np.testing.assert_allclose(result, np.sin(np.cos(X @ W)) @ W, atol=1e-5)


def sampler(x):
    def step(x, key):
        proposal, chance = x + jax.random.normal(key, x.shape), jax.random.uniform(key, x.shape)
        accepts = jnp.exp((x**2 - proposal**2) / 2) > chance
        return jnp.where(accepts, proposal * 1.01, jnp.sin(3 * x)), accepts

    return lax.scan(step, x[0], jax.random.split(jax.random.key(0), 200))


def adam_on_nothing(x):
    def loss(bias):
        y = x @ W + bias
        return jnp.mean(jnp.tanh((y - y.mean(0)) / y.std(0)) * x) * 1e3

    gradient = jax.grad(loss)(W[0])
    return W[0] - 0.01 * gradient / (abs(gradient) + 1e-8)


def attention(x):
    x, w = x.astype(jnp.bfloat16), W.astype(jnp.bfloat16)
    for _ in range(2):
        x = jnp.tanh(x + jax.nn.softmax(x @ w @ x.T / 4) @ x)
    return x


def newton(x):
    """It ends only when a step changes nothing, which noise would never allow."""

    def solve(_, row):
        def step(state):
            return state[1], (state[1] + 4 ** jnp.round(abs(row[0])) / state[1]) / 2

        return None, lax.while_loop(lambda s: abs(s[0] - s[1]) > 5e-7 * s[1], step, (0.0, 3.0))[1] * jnp.sin(row)

    return lax.scan(solve, None, x[:4])[1]


HEALTHY = {
    "chaotic": lambda x: chaotic(x[0]),
    "sampler": sampler,
    "near_ties": lambda x: jnp.argsort(jnp.tanh(1 + 2e-7 * jnp.arange(3000.0) + 0 * x[0, 0])),
    "cancellation": lambda x: (jnp.exp(x * 1e-5) - 1) / x + (x @ W - x @ W * (1 + 1e-7)).sum(),
    "adam_on_nothing": adam_on_nothing,
    "bfloat16": attention,
    "rows_of_all_sizes": lambda x: (x * jnp.logspace(-6, 6, 64, dtype=np.float32)[:, None]) @ W,
    "floor_of_a_quotient": lambda x: jnp.floor(jnp.round(x * 9) * 0.1 / (0.1 + 0 * x)),
    "ill_conditioned": lambda x: jnp.linalg.solve(x[:8, :3] @ x[:3, :8] + 1e-4 * jnp.eye(8), x[0, :8]),
    "long_sums_in_bfloat16": lambda x: [
        lax.reduce(y := jnp.tile(jnp.cos(x), (16, 1)).astype(jnp.bfloat16), jnp.bfloat16(0), lax.add, [0]),
        y.at[0 * y.argmax(1)].add(y),
    ],
    "newton": newton,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_rounding_is_never_blamed(name):
    _, blamed, checks = run(HEALTHY[name], X)
    assert blamed == [] and {check.state for check in checks} == {"trusted"}
    assert max(check.difference for check in checks) > 0, "nothing differed, so this shows nothing"


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_an_unrounded_product_is_no_fault_where_many_terms_cancel(dtype):
    """As a fused multiply-add leaves it. With so many elements, noise that can cancel will."""
    x = normal(200_000).astype(dtype)
    unrounded = lambda y, a, b: y + abs(a) * (jnp.finfo(dtype).eps / 2)  # noqa: E731
    assert run(lambda x, y: 0.9 * x + 0.1 * y, x, -9 * x, add=unrounded)[1] == []


@pytest.mark.parametrize("limit", ["MOST_CPU_SECONDS", "MOST_MEMORY"])
def test_a_program_too_large_for_the_cpu_is_checked_on_a_sample(monkeypatch, limit):
    def function(x):
        return jnp.cos(jnp.cos(x @ W) @ W) * (2 if limit == "MOST_MEMORY" else 3)

    monkeypatch.setattr(paired_call, limit, 0)
    monkeypatch.setattr(paired_call.CpuSide, "run", None)
    monkeypatch.setattr(operations, "SAMPLE_FLOPS", 5e4)
    _, blamed, (check,) = run(function, X)
    assert (blamed, check.extent) == ([], "sample")
    result, blamed, _ = run(function, X[:60], matmul=lambda y, *_: y.at[..., -1, -1].set(0))
    assert set(blamed) == {"dot_general"}
    np.testing.assert_allclose(result, on_plain_cpu(function, X[:60]), atol=1e-5)


def test_a_check_that_cannot_be_made_sends_the_program_to_the_cpu_and_stores_no_pass(monkeypatch, tmp_path):
    from metalsafe.emulator import unknown

    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(paired_call.CpuSide, "compare", fail)
    with unknown.corrupted(cos=lambda y, _: -y), pytest.warns(metalsafe.FallbackWarning, match="too little memory"):
        np.testing.assert_allclose(metalsafe.jit(lambda x: jnp.cos(x))(X), np.cos(X), atol=1e-6)
    assert not list(tmp_path.glob("store/**/history/*"))


def test_eager_operations_pmap_and_segments_are_checked_with_callbacks_and_donation(everywhere):
    from metalsafe.emulator import unknown

    def step(x):
        jax.debug.callback(lambda mean: seen.append(float(mean)), jnp.cos(x).mean(), ordered=True)
        return jnp.cos(x) * 2

    seen, given = [], jnp.asarray(X) + 0
    with unknown.corrupted(cos=lambda y, _: -y), pytest.warns(metalsafe.FallbackWarning, match="cos"):
        results = [jnp.cos(X), jax.pmap(jnp.cos)(X[None])[0], jax.jit(step, donate_argnums=0)(given) / 2]
    np.testing.assert_allclose(results, [np.cos(X)] * 3, atol=1e-6)
    assert given.is_deleted() and seen == [pytest.approx(np.cos(X).mean())]


def test_programs_that_differ_only_in_a_constant_are_checked_apart():
    defects = {"cos": lambda y, x: jnp.where(abs(x) > 50, 0, y)}
    assert run(lambda x: jnp.cos(x * 2), X, **defects)[1] == []
    assert run(lambda x: jnp.cos(x * 200), X, **defects)[1] == ["cos"]


def test_off_is_the_only_way_to_go_without():
    with metalsafe.configure(guard="off"):
        result, blamed, (check,) = run(jnp.cos, X, cos=lambda y, _: y * 0)
    assert (blamed, check.state, result.any()) == ([], "off", False)


@pytest.mark.parametrize(("trips", "start"), [(300, 30), (3000, 30), (3000, 52)])
def test_a_fault_late_in_a_chaotic_loop(trips, start, monkeypatch):
    def function(x):
        return lax.scan(lambda x, t: (3.1 * jnp.sin(x + t), None), x, jnp.linspace(0, 60, trips))[0]

    monkeypatch.setattr("metalsafe.fallbacks.running.stretches.FIRST_CHECK_SECONDS", 1e3)  # whatever the load
    assert run(function, X[0], sin=lambda y, x: jnp.where(x > start, 0, y))[1] == ["sin"]


def test_a_fault_in_a_loop_itself_is_announced_although_only_the_host_takes_over(monkeypatch):
    from metalsafe.emulator import metal

    to_mps = metal.to_mps

    def wrong_in_loops(module, macos):
        program = to_mps(module, macos)
        return program.replace('"mps.sin"', '"mps.negative"') if "scf.while" in program else program

    def function(x):
        return lax.fori_loop(0, 3, lambda _, y: jnp.sin(y), x)

    monkeypatch.setattr(metal, "to_mps", wrong_in_loops)
    result, blamed, _ = run(function, X)
    assert blamed == ["scan"]
    np.testing.assert_allclose(result, on_plain_cpu(function, X), atol=1e-5)
