"""PRNG keys and the uint32 data that they hold."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from metalsafe.compat import names
from metalsafe.compat.names import parameter_names


def is_key(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def key_impl(dtype: Any) -> Any:
    return dtype._impl


def key_data(keys: Any) -> Any:
    return keys._base_array


def wrap_keys(data: Any, dtype: Any) -> Any:
    return names.KeyArray(dtype._impl, data)


def key_operation(name: str, key_aval: Any, params: dict[str, Any]) -> Callable[..., Any] | None:
    """What a random_* primitive computes from the keys' uint32 data."""
    if name not in names.KEY_OPERATIONS:
        return None
    function, impl = names.KEY_OPERATIONS[name], key_aval.dtype._impl
    options = {key: params[key] for key in parameter_names(function) if key in params and key != "impl"}
    if name == "random_seed":
        return lambda seeds: function(seeds, impl=impl)
    if name == "random_fold_in":
        return lambda data, messages: function(impl, data, messages, key_aval.shape)
    return lambda data: function(impl, data, key_aval.ndim, **options)
