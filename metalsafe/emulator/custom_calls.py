"""What the custom calls of the maintained plugins compute, in JAX's own operations, and how a module comes to use that.

Each model takes the call's operands and, by keyword, `config` and the types of the results, `out`.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.interpreters import mlir
from jax._src.lax import linalg

from . import stablehlo
from .editing import Editor


def _primitive(name: str) -> Any:
    return next(known for known in [*mlir._lowerings, *mlir._platform_specific_lowerings["cpu"]] if known.name == name)


def _as_primitive(name: str) -> Callable[..., Any]:
    """For a call whose configuration is the parameters of a primitive that the CPU can run."""
    return lambda *operands, config, **_: _primitive(name).bind(*operands, **json.loads(config or "{}"))


def _rope(x: Any, offset: Any, *, config: str, **_: Any) -> Any:
    options = json.loads(config)
    dims = options["dims"]
    positions = (jnp.arange(x.shape[-2], dtype=np.float32) + offset) * options["rope_scale"]
    angles = positions[:, None] * np.float32(options["base"] ** (-np.arange(0, dims, 2) / dims))
    first, second = np.s_[0:dims:2, 1:dims:2] if options["traditional"] else np.s_[: dims // 2, dims // 2 : dims]
    a, b, cos, sin = x[..., first], x[..., second], jnp.cos(angles), jnp.sin(angles)
    return (
        x.at[..., first]
        .set((a * cos - b * sin).astype(x.dtype))
        .at[..., second]
        .set((a * sin + b * cos).astype(x.dtype))
    )


def _rope_backward(x: Any, offset: Any, cotangent: Any, *, config: str, **_: Any) -> Any:
    return jax.vjp(lambda x: _rope(x, offset, config=config), x)[1](cotangent)


def _qr_padded_with_zeros(a: Any, *, out: Sequence[Any], **_: Any) -> list[Any]:
    factors = linalg.qr(_wide(a), full_matrices=False)
    return [jnp.pad(x, [(0, n - m) for m, n in zip(x.shape, spec.shape)]) for x, spec in zip(factors, out)]


def _eigh(a: Any, lower: bool) -> Any:
    return linalg.eigh(_wide(a), lower=lower, symmetrize_input=False)


def _svd(a: Any, *, out: Sequence[Any], **_: Any) -> list[Any]:
    if len(out) == 1:
        return [linalg.svd(_wide(a), compute_uv=False)]
    full = (out[1].shape[-1], out[2].shape[-2]) == a.shape[-2:]
    u, s, vt = linalg.svd(_wide(a), full_matrices=full)
    return [s, u, vt]


def _eig(a: Any, left: bool, right: bool) -> list[Any]:
    return list(linalg.eig(_wide(a), compute_left_eigenvectors=left, compute_right_eigenvectors=right))


def _schur(a: Any, *, out: Sequence[Any], **_: Any) -> Any:
    return linalg.schur(_wide(a))[: len(out)]


def _triangular_solve(a: Any, b: Any, *, config: str, **_: Any) -> Any:
    flags = dict(
        zip(("left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"), map(str.__eq__, config, "Lltc1"))
    )
    return linalg.triangular_solve(a, b, **flags)


def _tridiagonal_solve(*operands: Any, **_: Any) -> Any:
    return linalg.tridiagonal_solve(*map(_wide, operands))


def _fft(x: Any, *, config: str, out: Sequence[Any], **_: Any) -> list[Any]:
    options = json.loads(config)
    return [getattr(jnp.fft, options["fft_type"])(x, options["n"]), jnp.zeros(out[1].shape)]


def _wide(a: Any) -> Any:
    """LAPACK has no half precision."""
    return a.astype(jnp.promote_types(a.dtype, np.float32))


def _unary(name: str) -> Callable[..., Any]:
    return lambda x, **_: getattr(lax, name)(x)


_FUSED = "sdpa sdpa_bwd sdpa_causal sdpa_causal_bwd rms_norm rms_norm_bwd layer_norm layer_norm_bwd gelu gelu_bwd"
_QUANTIZED = "quantize dequantize quantized_matmul"
MODELS: dict[str, Callable[..., Any]] = {
    # jax-mps
    **{f"mps.{name}": _as_primitive(f"mps.{name}") for name in f"{_FUSED} {_QUANTIZED}".split()},
    **{
        f"mhlo.{name}": _unary(name)
        for name in ["sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh", "erf", "erf_inv"]
    },
    "mps.threefry2x32": _as_primitive("threefry2x32"),
    "mps.rope": _rope,
    "mps.rope_bwd": _rope_backward,
    "mps.qr": _qr_padded_with_zeros,
    "mps.eigh": lambda a, config, **_: _eigh(a, **json.loads(config)),
    "mps.svd": _svd,
    # applejax
    "mps_syevd": lambda a, **_: _eigh(a, lower=True),  # it is not told which triangle
    "mps_sgesdd": _svd,
    "mps_sgeev": lambda a, **_: [*_eig(a, True, True), np.int32(0)],
    "mps_sgees": _schur,
    # metaljax
    "metaljax_eigh": lambda a, config, **_: _eigh(a, config == "L"),
    "metaljax_svd": _svd,
    "metaljax_eig": lambda a, config, **_: _eig(a, "L" in config, "R" in config),
    "metaljax_schur": _schur,
    "metaljax_hessenberg": lambda a, **_: linalg.hessenberg(_wide(a)),
    "metaljax_tridiagonal": lambda a, config, **_: linalg.tridiagonal(_wide(a), lower=config == "L"),
    "metaljax_triangular_solve": _triangular_solve,
    "metaljax_tridiagonal_solve": _tridiagonal_solve,
    # jax-graft, whose singular value routines give back their operand first
    "metal$fft": _fft,
    "metal$lapack_getrf": lambda a, **_: linalg.lu(a),
    "metal$lapack_geqrf": lambda a, **_: linalg.geqrf(a),
    "metal$lapack_orgqr": lambda a, taus, **_: linalg.householder_product(a, taus),
    "metal$lapack_syevd": lambda a, config, **_: _eigh(a, **json.loads(config)),
    "metal$lapack_gesdd": lambda a, out, **_: [a, *_svd(a, out=out[1:])],
    "metal$lapack_gesdd_novec": lambda a, out, **_: [a, *_svd(a, out=out[1:])],
    "metal$lapack_gtsv": _tridiagonal_solve,
    "AllocateBuffer": lambda out, **_: jnp.zeros(out[0].shape),
}


def described(module: Any) -> frozenset[str]:
    """Each custom call in the module, as its name followed by its options and its operands' types."""
    calls = (op for op in stablehlo.nested(module.operation) if stablehlo.target(op))
    return frozenset(" ".join([stablehlo.target(op), _config(op), *(str(x.type) for x in op.operands)]) for op in calls)


def replaced(module: Any) -> Any:
    """A module that XLA can compile, in which a function stands for each call that has a model."""
    editor = Editor(module)
    for op in editor.originals:
        if model := MODELS.get(stablehlo.target(op)):
            editor.replace(op, model, op.operands, config=_config(op), out=stablehlo.specs(op.results))
    return editor.finish()


def _config(op: Any) -> str:
    """The call's own text, or for a typed call its attributes as JSON."""
    if "mhlo.backend_config" in op.attributes:
        options = op.attributes["mhlo.backend_config"]
        return json.dumps({item.name: getattr(item.attr, "value", item.attr) for item in options}, default=str)
    return getattr(op.attributes["backend_config"], "value", "") if "backend_config" in op.attributes else ""
