"""Fit u'' = -pi^2 sin(pi x) with an Equinox MLP under filter_jit, and save and reload it."""

import io
import json

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

SEED = 0
TOLERANCE = {"rtol": 2e-3, "atol": 2e-4}


class Field(eqx.Module):
    net: eqx.nn.MLP

    def __call__(self, x):
        return x * (1 - x) * self.net(x)


def residual_loss(field, xs):
    xs = eqx.error_if(xs, (xs < 0) | (xs > 1), "collocation point outside the domain")
    curvature = jax.vmap(jax.grad(jax.grad(field)))(xs)
    return jnp.mean((curvature + jnp.pi**2 * jnp.sin(jnp.pi * xs)) ** 2)


@eqx.filter_jit(donate="all")
def train_step(field, opt_state, key):
    loss, grads = eqx.filter_value_and_grad(residual_loss)(field, jax.random.uniform(key, (64,)))
    updates, opt_state = optimiser.update(grads, opt_state)
    return eqx.apply_updates(field, updates), opt_state, loss


model_key, data_key = jax.random.split(jax.random.key(SEED))
field = Field(eqx.nn.MLP("scalar", "scalar", 24, 2, activation=jnp.tanh, key=model_key))
optimiser = optax.adam(3e-3)
opt_state = optimiser.init(eqx.filter(field, eqx.is_array))

losses = []
for step in range(150):
    field, opt_state, loss = train_step(field, opt_state, jax.random.fold_in(data_key, step))
    losses.append(loss.item())

checkpoint = io.BytesIO()
eqx.tree_serialise_leaves(checkpoint, field)
checkpoint.seek(0)
restored = eqx.tree_deserialise_leaves(checkpoint, field)
values = eqx.filter_jit(eqx.filter_vmap(restored))(jnp.array([0.25, 0.5, 0.75]))
print(json.dumps({"losses": losses[::49], "values": values.tolist()}))
