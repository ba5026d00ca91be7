"""Recipes for dots, convolutions and pooling."""

from .table import recipe


@recipe(4)
def dot(g):
    x = g.pick(g.choice(["f", "fiubc"]))
    axes = g.permutation(x.ndim)
    contracted = axes[: g.choice([0, 1, 1, 1, 2])]
    batch = axes[len(contracted) :][: g.choice([0, 0, 1, 2])]
    sizes = [x.shape[axis] for axis in (*contracted, *batch)] + list(g.shape(g.choice([0, 1, 1, 2])))
    places = g.permutation(len(sizes))
    y = g.like([sizes[places.index(axis)] for axis in range(len(sizes))], x.dtype)
    sides = [(x, contracted, batch), (y, places[: len(contracted)], places[len(contracted) :][: len(batch)])]
    operands, *numbers = zip(*g.sample(sides, 2))
    wider = {"bfloat16": "float32", "float16": "float32", "int8": "int32", "int16": "int32"}.get(x.dtype)
    option = f", preferred_element_type=jnp.{wider}" if wider and g.chance(0.5) else ""
    g.emit(f"lax.dot_general(*{operands}, {tuple(numbers)}{option})")


def _steps(g, rank):
    return tuple(g.choice([1, 1, 2]) for _ in range(rank))


def _within(g, usual, size):
    return min(g.extent(1, usual), max(size, usual))


def _padding(g, rank):
    return tuple((g.choice([0, 0, 1, 2, -1]), g.choice([0, 0, 1, 2, -1])) for _ in range(rank))


@recipe(2)
def convolution(g):
    space = "HWD"[: g.choice([1, 2, 2, 2, 3])]
    features, batches = g.choice([(1, 1), (1, 1), (1, 1), (2, 1), (1, 2)])
    inner = g.randint(1, 2)
    image = {"N": batches * g.extent(1, 2), "C": inner * features} | {axis: g.extent(2, 5) for axis in space}
    kernel = {"O": features * batches * g.extent(1, 2), "I": inner} | {
        axis: _within(g, 3, image[axis]) for axis in space
    }
    usual = g.choice([(f"N{space}C", f"{space}IO", f"N{space}C"), (f"NC{space}", f"OI{space}", f"NC{space}")])
    layouts = tuple("".join(g.sample(layout, len(layout))) if g.chance(0.4) else layout for layout in usual)
    x = g.pick(g.choice(["f", "f", "fiu"]))
    x = g.converted(x, [image[axis] for axis in layouts[0]], x.dtype)
    w = g.like([kernel[axis] for axis in layouts[1]], x.dtype)
    # Whether an infinite weight meets the zeros of the padding is left to the backend.
    w = f"jnp.nan_to_num({w}, posinf=2, neginf=-2)" if "float" in x.dtype else w
    rank = len(space)
    options = (_steps(g, rank), _padding(g, rank), _steps(g, rank), _steps(g, rank), layouts, features, batches)
    g.emit(f"lax.conv_general_dilated({x}, {w}, *{options})")


@recipe(2.5)
def pooling(g):
    x = g.pick("fiu", rank=g.choice([1, 1, 4]))
    body = g.choice(["max", "max", "min", "add"])
    if body == "add":
        start = "0"
    elif "float" in x.dtype:
        start = "-inf" if body == "max" else "inf"
    else:
        start = f"jnp.iinfo(jnp.{x.dtype}).{'min' if body == 'max' else 'max'}"
    window = tuple(_within(g, min(max(size, 1), 3), size) for size in x.shape)
    options = [window, _steps(g, x.ndim), g.choice(["VALID", "SAME", _padding(g, x.ndim)])]
    if max(window) == 1:  # XLA's own CPU compiler aborts on such a window with negative padding
        options[2] = "SAME"
    options += [_steps(g, x.ndim), _steps(g, x.ndim)] if g.chance(0.2) else []
    g.emit(f"lax.reduce_window({x}, np.array({start}, jnp.{x.dtype}), lax.{body}, *{tuple(options)})")
