"""Arrays of more than 4 GiB. Values are checked at a far lower limit, and the real one by compiling."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.closeness import assert_close
from support.compare import CPU, plan_of
from support.forms import assert_repair_is_equal, draw, fired, hazards_of, repaired, shaped

from metalsafe.ir.reader import Reader
from metalsafe.rewrites.algorithms import geometry
from metalsafe.rewrites.algorithms.cuts import IN_TURN, cuts
from metalsafe.rewrites.algorithms.folds import MONOIDS
from metalsafe.rewrites.algorithms.pieces import piece_of

rng = np.random.default_rng(0)
X, POSITIONS = draw(rng, (4, 6, 3)), np.int32([[3], [0], [9], [-2], [3]])
ROWS = lax.GatherDimensionNumbers((1, 2), (0,), (0,))
INTO_ROWS = lax.ScatterDimensionNumbers((1, 2), (0,), (0,))
ONE_OPERATION = {
    "stretching": (lax.mul, X, X[:, :1]),
    "broadcast": (lambda x: lax.broadcast_in_dim(x, (4, 5, 2, 3), (0, 2, 3)), X[:, :1]),
    "iota": (lambda: lax.broadcasted_iota(np.float32, (3, 5), 1),),
    "reshape": (lambda x: x.reshape(9, 8), X),
    "transpose": (lambda x: x.transpose(2, 0, 1), X),
    "slice": (lambda x: lax.slice(x, (1, 1, 0), (4, 6, 3), (1, 2, 1)), X),
    "reverse": (lambda x: lax.rev(x, [1]), X),
    "concatenate": (lambda x, y: lax.concatenate([x, y], 1), X, X[:, :3]),
    "sum": (lambda x: lax.reduce(x, 0.0, lax.add, [0, 2]), X),
    "sort": (lambda x, y: lax.sort((x, y), 1), X, -X),
    "dot": (lambda x, y: lax.dot_general(x, y, (([2], [0]), ([0], [2]))), X, X.T),
    "convolution": (lambda x, w: lax.conv(x, w, [1], "SAME"), X, X[:3, :, :2]),
    "update": (lambda x, u, i: lax.dynamic_update_slice_p.bind(x, u, i, i, i), X, -X[:3, :4], np.int32(5)),
    **{
        f"gather, {mode}": (lambda x, i, mode=mode: lax.gather(x, i, ROWS, (1, 6, 3), mode=mode), X, POSITIONS)
        for mode in ("clip", "fill")
    },
    **{
        f"scatter, {mode}": (lambda *x, mode=mode: lax.scatter_add(*x, INTO_ROWS, mode=mode), X, POSITIONS, X[[0] * 5])
        for mode in ("clip", "drop")
    },
    "batched gather": (
        jax.vmap(lambda x, i: lax.gather(x, i, ROWS, (1, 2, 1), mode="clip")),
        X[..., None],
        POSITIONS[:4, None],
    ),
}


@pytest.mark.parametrize("name", ONE_OPERATION)
def test_every_cut_of_an_operation_gives_its_result(name):
    function, *arguments = ONE_OPERATION[name]
    op = Reader().read(jax.make_jaxpr(function)(*arguments)).ops[-1]
    given = [draw(rng, x.shape) if x.dtype.kind == "f" else np.resize(POSITIONS, x.shape) for x in op.inputs]
    arrays = dict(zip(op.inputs, given))

    def in_two(cut):
        pieces = []
        for start, stop in ((0, cut.size // 2), (cut.size // 2, cut.size)):
            spans, compute = piece_of(op, cut, start, stop)
            parts = [arrays[x] if axis is None else arrays[x].take(range(a, b), axis) for x, axis, a, b in spans]
            pieces.append(jax.tree.leaves(compute(*parts, *(pieces[0] if pieces and cut.join == IN_TURN else ()))))
        if cut.join == IN_TURN:
            return pieces[1]
        return [MONOIDS[cut.join](*pair) if cut.join else jnp.concatenate(pair, cut.result) for pair in zip(*pieces)]

    with jax.default_device(CPU):
        ways = [cut for cut in cuts(op) if cut.size > 1]
        whole, *cut_up = jax.jit(
            lambda: [op.primitive.bind(*map(arrays.get, op.inputs), **op.params), *map(in_two, ways)]
        )()
    assert ways
    for results in cut_up:
        for got, want in zip(results, jax.tree.leaves(whole), strict=True):
            assert_close(np.asarray(got), np.asarray(want))


def attention(q, k, v):
    return jax.nn.softmax(q @ k.mT) @ v


def head_loss(w, h, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(h @ w), labels[..., None], -1).mean()


def kernel(x):
    return jnp.exp(-jnp.square(x[:, None] - x).sum(-1))


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (jax.grad(lambda *x: jnp.sin(attention(*x)).sum(), (0, 1, 2)), [draw(rng, (3, 21, 2)) for _ in range(3)]),
        (
            jax.grad(head_loss, (0, 1)),
            (draw(rng, (3, 47)), draw(rng, (5, 6, 3)), rng.integers(47, size=(5, 6), dtype="i4")),
        ),
        (lambda x: lax.fori_loop(0, 2, lambda _, v: kernel(x) @ v, x[:, 0]), (draw(rng, (33, 2)),)),
        (lambda x: jnp.sort(jnp.sort(kernel(x), 0), 1)[5], (draw(rng, (33, 1)),)),
        (lambda x, i: x[i], (draw(rng, (9, 4, 4)), rng.integers(-9, 12, size=40, dtype="i4"))),
    ],
    ids=["attention", "language model's head", "in a loop", "along one axis and then another", "a gather's indices"],
)
def test_pieces_give_the_whole(monkeypatch, function, arguments):
    monkeypatch.setattr(geometry, "MOST_BYTES", 4096)
    assert_repair_is_equal(function, *arguments, rule="work_in_pieces")


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (attention, [shaped(2, 29_640, 64)] * 3),
        (lambda x, i: x[i], [shaped(50_257, 768), shaped(800_000, dtype=np.int32)]),
        (lambda x, i: x[i], [shaped(300_000, 10_000, dtype=np.int8), shaped(9, dtype=np.int32)]),
        (lambda: (lax.iota(np.uint32, 3 * 10**9) % 7).sum(), []),
        (lambda x: x.sum(1), [shaped(40_000, 40_000, dtype=jnp.bfloat16)]),
    ],
    ids=[
        "attention",
        "a gather's indices",
        "a gather from over 2^31",
        "a count beyond int32",
        "widened by another rule",
    ],
)
def test_the_plugin_gets_nothing_huge(function, arguments):
    assert hazards_of(function, *arguments) == []


def test_a_huge_result_takes_to_the_cpu_only_what_shares_it():
    assert plan_of(lambda x: kernel(jnp.sin(x)), shaped(40_000, 2)) == ["GPU", "CPU"]


def test_an_array_too_large_for_any_mac_is_left_whole():
    result = repaired(lambda x: kernel(x).sum(), shaped(10**6, 2))
    assert result.blocked and "work_in_pieces" not in fired(result)
