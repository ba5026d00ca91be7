"""Recipes for elementwise operations, shapes, indexing, reductions, order, random numbers and linear algebra.

None may depend on what JAX leaves to the backend, such as which of two colliding updates wins.
"""

import math

from .table import recipe

_ON_FLOATS = """lax.exp lax.log lax.log1p lax.expm1 lax.tanh lax.sin lax.cos lax.sqrt lax.rsqrt lax.cbrt lax.floor
    lax.ceil lax.round jnp.rint lax.sign lax.abs lax.neg lax.erf lax.erfc lax.erf_inv lax.lgamma lax.sinh lax.cosh
    lax.asinh lax.acosh lax.atanh lax.asin lax.acos lax.atan lax.logistic jnp.isnan jnp.isfinite jnp.nan_to_num
    jax.nn.relu jax.nn.softplus jax.nn.gelu jnp.square jnp.reciprocal""".split()  # noqa: SIM905
_ON_INTEGERS = ["lax.population_count", "lax.clz", "jnp.invert", "lax.neg", "jnp.abs", "lax.sign", "jnp.square"]
_ON_COMPLEX = ["jnp.abs", "jnp.real", "jnp.imag", "jnp.conj", "jnp.exp", "jnp.sqrt", "jnp.log", "jnp.square"]
_BINARY = {
    "fiubc": ["jnp.add", "jnp.multiply", "jnp.equal", "jnp.not_equal"],
    "fiub": ["jnp.maximum", "jnp.minimum", "jnp.less", "jnp.greater_equal", "jnp.less_equal", "jnp.greater"],
    "fiu": ["lax.sub", "lax.div", "lax.rem", "jnp.floor_divide", "jnp.remainder"],
    "f": ["lax.pow", "lax.atan2", "jnp.logaddexp", "jnp.hypot"],
    "iub": ["jnp.bitwise_and", "jnp.bitwise_or", "jnp.bitwise_xor"],
    "iu": ["lax.shift_left", "lax.shift_right_logical", "lax.shift_right_arithmetic"],
}


@recipe(6)
def unary(g):
    kinds, names = g.choices([("f", _ON_FLOATS), ("iu", _ON_INTEGERS), ("c", _ON_COMPLEX)], [7, 2, 0.5])[0]
    g.emit(f"{g.choice(names)}({g.pick(kinds)})")


@recipe(9)
def binary(g):
    kinds = g.choices(list(_BINARY), [5, 4, 3, 1, 1, 1.5])[0]
    x = g.pick(kinds)
    shape = g.choice([x.shape, x.shape, (), tuple(g.choice([1, size]) for size in x.shape)])
    first, second = g.sample([x, g.like(shape, x.dtype)], 2)
    g.emit(f"{g.choice(_BINARY[kinds])}({first}, {second})")


@recipe(3)
def choose(g):
    x = g.pick("fiub")
    y, z = g.like(x.shape, x.dtype), g.like(g.choice([(), x.shape]), x.dtype)
    if g.chance(0.6):
        g.emit(f"jnp.where({g.like(g.choice([(), x.shape, x.shape]), 'bool')}, {x}, {z})")
    elif x.dtype != "bool" and g.chance(0.5):
        g.emit(f"lax.clamp({z}, {x}, {y})")
    else:
        g.emit(f"lax.select_n({g.like(x.shape, 'int32')} % 3, {x}, {y}, {g.like(x.shape, x.dtype)})")


@recipe(1)
def mask(g):
    x = g.pick("fiu")
    compared = f"({x} {g.choice(['==', '<', '>='])} {g.randint(0, 2)})"
    g.emit(g.choice([f"jnp.log({compared})", f"{x} * {compared}", f"jax.nn.one_hot({x}.astype(jnp.int32), 3)"]))


@recipe(4)
def cast(g):
    form = g.choices(range(5), [8, 1.5, 1, 0.7, 0.4])[0]
    if form == 0:
        g.emit(f"{g.pick('fiub')}.astype(jnp.{g.dtype()})")
    elif form == 1:  # not to floats, which would make subnormals
        g.emit(f"lax.bitcast_convert_type({g.pick('fiu')}, jnp.{g.dtype('iu')})")
    elif form == 2:
        g.emit(f"lax.reduce_precision({g.pick('f')}, {g.randint(2, 8)}, {g.randint(1, 12)})")
    elif form == 3:
        g.emit(f"{g.pick('f')}.astype(jnp.{g.choice(['float8_e4m3fn', 'float8_e5m2'])}).astype(jnp.float32)")
    else:
        g.emit(f"{g.pick('iu')}.astype(jnp.{g.choice(['int4', 'uint4'])}).astype(jnp.int32)")


@recipe(0.7)
def barrier(g):
    g.emit(f"lax.optimization_barrier(({g.pick()}, {g.pick() if g.chance(0.5) else ''}))")


@recipe(3)
def broadcast(g):
    x = g.pick()
    rank = x.ndim + g.randint(0, 2)
    axes, shape = sorted(g.sample(range(rank), x.ndim)), list(g.shape(rank))
    for axis, size in zip(axes, x.shape):
        shape[axis] = shape[axis] if size == 1 else size
    g.emit(f"lax.broadcast_in_dim({x}, {tuple(shape)}, {tuple(axes)})")


@recipe(5)
def rearrange(g):
    x = g.pick(rank=1)
    order = g.permutation(x.ndim)
    shape = tuple(g.sample([*x.shape, 1], x.ndim + 1))
    forms = [f"{x}.transpose({order})"] * 4 + [f"{x}.reshape({shape})", f"{x}.ravel()", f"{x}.squeeze()"]
    forms += [f"lax.reshape({x}, {shape}, {order})", f"lax.rev({x}, {g.axes(x)})", f"jnp.tile({x}, 2)"]
    forms += [f"jnp.roll({x}, {g.randint(-2, 2)}, {g.axis(x)})", f"jnp.tril({x})", f"jnp.diagonal({x})"]
    g.emit(g.choice(forms))


@recipe(2)
def static_slice(g):
    x = g.pick(rank=1)
    parts = [g.choice([":", "1:", ":-1", "::2", "::-1", "1::3", ":1", "0", "-1", "None"]) for _ in x.shape]
    g.emit(f"{x}[{', '.join(parts)}]")


@recipe(2)
def concatenate(g):
    x = g.pick(rank=1)
    axis = g.axis(x)
    other = g.like([g.length() if i == axis else size for i, size in enumerate(x.shape)], x.dtype)
    g.emit(f"jnp.concatenate({g.sample([x, other, x], g.randint(2, 3))}, {axis})")


@recipe(2)
def pad(g):
    x = g.pick(rank=1)
    amounts = [(g.randint(-1, 2), g.randint(-1, 2), g.choice([0, 0, 1])) for _ in x.shape]
    if g.chance(0.8):
        g.emit(f"lax.pad({x}, {g.like((), x.dtype)}, {amounts})")
    else:
        g.emit(f"jnp.pad({x}, 1, {g.choice(['edge', 'reflect', 'wrap'])!r})")


@recipe(3)
def dynamic_slice(g):
    x = g.pick(rank=1)
    sizes = tuple(g.choice([size, g.randint(min(size, 1), size)]) for size in x.shape)
    starts = g.indices((x.ndim,), min(x.shape))
    starts = ", ".join(
        f"{starts}[{i}]" if g.chance(0.7) else f"jnp.{starts.dtype}({g.randint(0, 3)})" for i in range(x.ndim)
    )
    if g.chance(0.5):
        g.emit(f"lax.dynamic_slice({x}, [{starts}], {sizes})")
    else:
        g.emit(f"lax.dynamic_update_slice({x}, {g.like(sizes, x.dtype)}, [{starts}])")


def _subscript(g, x):
    """Text between the brackets, with one or two arrays of indices."""
    shape = g.shape(g.choice([0, 1, 1, 2]))
    indexed = g.sample(range(x.ndim), min(x.ndim, g.choice([1, 1, 2])))
    parts = [g.indices(shape, n) if i in indexed else g.choice([":", ":", "1:", ":2"]) for i, n in enumerate(x.shape)]
    return ", ".join(map(str, parts)), math.prod(shape)


@recipe(3.5)
def gather(g):
    x = g.pick(rank=1)
    mode = g.choice(["'clip'", "'fill'"])
    if g.chance(0.25):
        axis = g.axis(x)
        positions = g.indices([2 if i == axis else size for i, size in enumerate(x.shape)], x.shape[axis])
        g.emit(f"jnp.take_along_axis({x}, {positions}, {axis}, mode={mode})")
    else:
        g.emit(f"{x}.at[{_subscript(g, x)[0]}].get(mode={mode})")


@recipe(3.5)
def scatter(g):
    x = g.pick(rank=1)
    subscript, count = _subscript(g, x)
    how, mode = g.choice(["set", "set", "add", "add", "multiply", "min", "max", "apply"]), g.choice(["drop", "clip"])
    if how == "apply":
        update = g.choice(["jnp.square", "lambda x: x + x", "jnp.negative"])
    else:
        read = g.emit(f"{x}.at[{subscript}].get(mode='clip')")
        update = g.like(() if how == "set" and count > 1 else read.shape, x.dtype)
    g.emit(f"{x}.at[{subscript}].{how}({update}, mode={mode!r})")


@recipe(5)
def reduce(g):
    name = g.choice(["sum", "sum", "prod", "max", "min", "any", "all", "mean", "argmax", "argmin"])
    x = g.pick("fiubc" if name == "sum" else "fiub", rank=1)
    axes = g.axis(x) if name.startswith("arg") else g.axes(x)
    g.emit(f"jnp.{name}({_bounded(x) if name == 'prod' else x}, {axes}, keepdims={g.chance(0.3)})")


def _bounded(x):
    """Whether a product overflows on the way depends on the order of its factors."""
    return f"jnp.clip({x}, -1.5, 1.5)" if "float" in x.dtype else x


@recipe(1.5)
def general_reduce(g):
    kinds, body, start = g.choice([
        ("iub", "lax.bitwise_or", 0), ("iub", "lax.bitwise_xor", 0), ("iub", "lax.bitwise_and", None),
        ("fiu", "lax.max", None), ("fiu", "lax.min", None), ("f", "jnp.logaddexp", "-inf"),
        ("fiu", "lambda a, b: a + b", 0),
    ])  # fmt: skip
    x = g.pick(kinds, rank=1)
    # A backend may apply the initial value any number of times.
    start = g.like((), x.dtype) if start is None else f"np.array({start}, jnp.{x.dtype})"
    g.emit(f"lax.reduce({x}, {start}, {body}, {g.axes(x)})")


@recipe(2)
def cumulative(g):
    name = g.choice(["cumsum", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"])
    x = g.pick("f" if name == "cumlogsumexp" else "fiu", rank=1)
    g.emit(f"lax.{name}({_bounded(x) if name == 'cumprod' else x}, {g.axis(x)}, reverse={g.chance(0.3)})")


@recipe(3)
def order(g):
    x = g.pick("fiub", rank=1)
    axis, form = g.axis(x), g.randrange(6)
    if form == 0:
        g.emit(f"lax.sort(({x}, {g.like(x.shape, g.dtype('fiub'))}), {axis}, num_keys={g.randint(1, 2)})")
    elif form == 1:
        g.emit(f"lax.top_k({x}, {g.randint(0, min(x.shape[-1], 4))})")
    elif form == 2:
        g.emit(f"jnp.searchsorted(jnp.sort({x}.ravel()), {g.like(g.shape(1), x.dtype)})")
    else:
        g.emit(f"jnp.{g.choice(['sort', 'argsort'])}({x}, {axis}, descending={g.chance(0.3)})")


@recipe(1.5)
def library_function(g):
    x = g.pick("fiub", rank=1)
    forms = [f"jax.nn.softmax({x}, {g.axis(x)})", f"jax.nn.logsumexp({x}, {g.axes(x)})", f"jnp.var({x}, {g.axes(x)})"]
    forms += [f"jnp.nonzero({x}, size=3)", f"jnp.unique({x}, size=4)", f"jnp.median({x}, {g.axis(x)})"]
    forms += [f"jnp.bincount({x}.ravel(), length=4)", f"jnp.packbits({x})", f"jnp.diff({x})", f"jnp.isin({x}, {x}[0])"]
    g.emit(g.choice(forms))


@recipe(1)
def sample(g):
    seed, shape = g.like((), "uint32"), g.shape()
    key = f"jax.random.key({seed}, impl={g.choice(['threefry2x32'] * 4 + ['rbg'])!r})"
    key = g.choice([key, f"jax.random.split({key}, 3)[{g.indices((), 3)}]"])
    forms = [f"bits({key}, {shape})", f"uniform({key}, {shape}, jnp.float32)", f"normal({key}, {shape}, jnp.float32)"]
    g.emit("jax.random." + g.choice([*forms, f"randint({key}, {shape}, -3, 9)", f"permutation({key}, 5)"]))


def _tame(x):
    """Where one NaN spreads in a factorization or a transform depends on the algorithm."""
    return f"jnp.tanh(jnp.nan_to_num({x}.astype(jnp.float32)))"


@recipe(0.8)
def linear_algebra(g):
    n, batch = g.extent(1, 4), g.shape(g.choice([0, 0, 1]))
    x = g.converted(g.pick("f"), (*batch, n, n), "float32")
    a = g.emit(f"{_tame(x)} + {2 * n} * jnp.eye({n}, dtype=jnp.float32)")  # well-conditioned
    forms = [f"cholesky({a})", f"inv({a})", f"det({a})", f"qr({a})", f"solve({a}, {_tame(x)})"]
    g.emit("jnp.linalg." + g.choice(forms))


@recipe(0.6)
def fft(g):
    x = g.pick("f", rank=1)
    g.emit(f"jnp.fft.{g.choice(['fft', 'ifft', 'rfft', 'irfft'])}({_tame(x)}, axis={g.axis(x)})")
