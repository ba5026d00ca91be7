"""Recipes for loops, branches and transformations, whose functions are random programs too."""

from .table import recipe


def _results(g, types, parameters):
    """Variables of these types: the latest one, and others that may only be passed on."""
    latest, results = g.pick(), []
    computed = g.randrange(len(types))
    for index, type in enumerate(types):
        same = [x for x in parameters if x.type == type]
        if index == computed:
            results.append(g.converted(latest, *type))
        else:
            results.append(g.choice(same) if same and g.chance(0.5) else g.like(*type))
    return results


def _operands(g):
    return [g.pick() for _ in range(g.randint(1, 2))]


@recipe(3.5, nests=True)
def scan(g):
    carries, xs = _operands(g), [g.pick(rank=1)] if g.chance(0.75) else []
    length = xs[0].shape[0] if xs else g.length()
    types = [x.type for x in carries]
    body = g.function(types + [(x.shape[1:], x.dtype) for x in xs], lambda *p: [g.pick(), *_results(g, types, p)])
    step = f"lambda carry, x: (lambda y, *new: (new, y))(*{body.name}(*carry, *x))"
    options = f"length={min(length, 7)}, reverse={g.chance(0.3)}, unroll={g.choice([1, 1, 1, 2])}"
    g.emit(f"lax.scan({step}, {tuple(carries)}, {xs}, {options})", body)


@recipe(2.5, nests=True)
def loop(g):
    """A count bounds it. A flag among the carries may end it sooner."""
    carries = [g.like((), "bool"), *_operands(g)]
    types = [x.type for x in carries]
    body = g.function([((), "int32"), *types], lambda *p: _results(g, types, p))
    limit = g.choice([g.randint(0, 3), f"{g.like((), 'int32')} % 4"])
    if g.chance(0.4):
        bounds = f"np.int32(0), np.int32({limit})" if isinstance(limit, int) else f"np.int32(0), {limit}"
        g.emit(f"lax.fori_loop({bounds}, lambda i, c: {body.name}(i, *c), {tuple(carries)})[1:]", body)
    else:
        test = f"lambda c: (c[0] < {limit})" + g.choice(["", " & c[1]"])
        start = f"(np.int32(0), *{carries})"
        g.emit(f"lax.while_loop({test}, lambda c: (c[0] + 1, *{body.name}(*c)), {start})[{g.randint(0, 2)}:]", body)


@recipe(3, nests=True)
def branch(g):
    operands = _operands(g)
    types = [x.type for x in operands]
    branches = [g.function(types, lambda *p: _results(g, types, p)) for _ in range(g.choice([2, 2, 3]))]
    names = ", ".join(function.name for function in branches)
    if len(branches) == 2:
        g.emit(f"lax.cond({g.like((), 'bool')}, {names}, *{operands})", *branches)
    else:
        g.emit(f"lax.switch({g.indices((), 2)}, [{names}], *{operands})", *branches)


def _longer(g, kinds):
    g.extend(1)
    return [g.pick(kinds)]


@recipe(4, nests=True)
def differentiate(g):
    x = g.pick("f")
    function = g.function([x.type], lambda _: _longer(g, "f"))
    name = g.choice([function.name, function.name, f"jax.checkpoint({function.name})"])
    if g.chance(0.8):
        g.emit(f"jax.grad(lambda x: jnp.sin({name}(x)).sum())({x})", function)
    else:
        g.emit(f"jax.jvp({name}, [{x}], [{g.like(*x.type)}])", function)


@recipe(4, nests=True)
def vectorize(g):
    x = g.pick(rank=1)
    axis = g.axis(x)
    other = g.like((x.shape[axis],), g.choice(["int32", "bool", "float32"]))
    types = [(x.shape[:axis] + x.shape[axis + 1 :], x.dtype), ((), other.dtype)]
    function = g.function(types, lambda *_: _longer(g, "fiubc"))
    g.emit(f"jax.vmap({function.name}, ({axis}, 0), {g.choice([0, -1])})({x}, {other})", function)
