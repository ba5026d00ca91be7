"""Pseudo-spectral 2-D vorticity solver with a complex state, compiled ahead of time."""

import json

import jax
import jax.numpy as jnp

SEED = 0
TOLERANCE = {"rtol": 5e-4, "atol": 1e-4}
N, VISCOSITY, DT = 48, 5e-3, 0.02

kx = jnp.fft.fftfreq(N, 1 / N)[:, None]
ky = jnp.fft.rfftfreq(N, 1 / N)[None, :]
k2 = kx**2 + ky**2
inverse_k2 = (1 / k2).at[0, 0].set(0.0)
keep = (jnp.abs(kx) < N / 3) & (ky < N / 3)


def tendency(w_hat):
    stream = w_hat * inverse_k2
    u, v, wx, wy = jnp.fft.irfft2(1j * jnp.stack([ky * stream, -kx * stream, kx * w_hat, ky * w_hat]))
    return -(keep * jnp.fft.rfft2(u * wx + v * wy)) - VISCOSITY * k2 * w_hat


def evolve(w_hat):
    def midpoint(_, w):
        return w + DT * tendency(w + 0.5 * DT * tendency(w))

    return jax.lax.fori_loop(0, 100, midpoint, w_hat)


w_hat = 12 * jnp.fft.rfft2(jax.random.normal(jax.random.key(SEED), (N, N))) * jnp.exp(-k2 / 18)
compiled = jax.jit(evolve).lower(w_hat).compile()
w_hat = compiled(w_hat).block_until_ready()
vorticity = jnp.fft.irfft2(w_hat)
shells = jnp.bincount(jnp.rint(jnp.sqrt(k2)).astype(int).ravel(), (jnp.abs(w_hat / N**2) ** 2).ravel(), length=N)

print(
    json.dumps(
        {
            "enstrophy": float(0.5 * jnp.mean(vorticity**2)),
            "probes": vorticity[::16, 7].tolist(),
            "spectrum": shells[1:5].tolist(),
            "phase": float(jnp.angle(w_hat[1, 2])),
        }
    )
)
