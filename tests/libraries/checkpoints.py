"""For test_checkpoints.py. Its arguments are this side, "mac" or "cpu", and another whose files it opens as well."""

import pickle
import sys
from pathlib import Path

if (side := sys.argv[1]) == "mac":
    import metalsafe
    from metalsafe.emulator import clock, device

    device.install(depth="nothing")
    clock.install(clock.MACHINES["nimble"], virtual=True)
    metalsafe.enable()

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import safetensors.flax

X = np.ones((64, 600), np.float32)
try:
    from flax import nnx

    graph, fresh = nnx.split(nnx.Linear(600, 600, rngs=nnx.Rngs(0)))
    step = jax.jit(lambda state: nnx.merge(graph, state)(X))
except ImportError:  # NNX follows a new JAX only after a while
    fresh = {"bias": jnp.zeros(600), "kernel": jax.random.uniform(jax.random.key(0), (600, 600))}
    step = jax.jit(lambda state: X @ state["kernel"] + state["bias"])
state = jax.tree.map(lambda x: x + 1 / 64, fresh)
leaves, tree = jax.tree.flatten(state)
assert len({device for x in leaves for device in x.devices()}) == (2 if side == "mac" else 1)
expected = step(state)

if not (folder := Path(side).resolve()).exists():
    with ocp.CheckpointManager(folder / "orbax") as manager:
        manager.save(0, args=ocp.args.StandardSave(state))
    (folder / "pickle").write_bytes(pickle.dumps(leaves))
    safetensors.flax.save_file({str(number): x for number, x in enumerate(leaves)}, folder / "safetensors")
    eqx.tree_serialise_leaves(folder / "leaves.eqx", leaves)

for writer in sys.argv[1:]:
    folder = Path(writer).resolve()
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), fresh)
    with ocp.CheckpointManager(folder / "orbax") as manager:
        opened = [manager.restore(0, args=ocp.args.StandardRestore(target)) for target in (fresh, types)]
        opened += [manager.restore(0, args=ocp.args.StandardRestore())] if side == "mac" else []
    opened.append(pickle.loads((folder / "pickle").read_bytes()))
    opened.append(safetensors.flax.load_file(folder / "safetensors"))
    opened.append(eqx.tree_deserialise_leaves(folder / "leaves.eqx", [jnp.zeros_like(x) for x in leaves]))
    for number, restored in enumerate(opened):
        result = step(tree.unflatten(jax.tree.leaves(restored)))
        assert result.devices() == expected.devices() == {jax.devices()[0]}, (writer, number)
        np.testing.assert_allclose(result, expected, rtol=0 if writer == side else 1e-4, err_msg=f"{writer} {number}")
