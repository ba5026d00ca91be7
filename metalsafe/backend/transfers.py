"""Holds an array while a plan runs, and moves it to each device at most once."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from metalsafe.backend.copies import Copy, copy_of
from metalsafe.backend.target import Target
from metalsafe.compat.arrays import put, relabel, whole_on
from metalsafe.compat.names import ArrayImpl
from metalsafe.reports.counters import COUNTERS
from metalsafe.rewrites.repair import carriers_of, part_dtypes

_TINY = 1024  # elements


def fetch(array: Any) -> Any:
    """An array as NumPy's. The user's transfer guard is for the user's own transfers."""
    if type(array) is ArrayImpl and array.size > _TINY and len(whole_on(array)) == 1:
        array = relabel(array, array.aval, array.sharding, False)  # JAX keeps what it fetches for as long as this lives
    if not jax.config.jax_transfer_guard_device_to_host:
        return np.asarray(array)
    with jax.transfer_guard_device_to_host("allow"):
        return np.asarray(array)


def _put(host: Any, device: Any) -> Any:
    if not jax.config.jax_transfer_guard_host_to_device:
        return put(host, device)
    with jax.transfer_guard_host_to_device("allow"):
        return put(host, device)


class Datum:
    __slots__ = ("borrowed", "copy", "cpu", "dtype", "gpu", "host")

    def __init__(
        self, dtype: Any, host: Any = None, cpu: Any = None, gpu: Sequence[Any] | None = None, borrowed: bool = False
    ) -> None:
        self.dtype = dtype
        self.host, self.cpu, self.gpu = host, cpu, gpu  # a NumPy array, a JAX array, and the parts as JAX arrays
        self.borrowed = borrowed  # someone else has these buffers too, so a result must be a copy
        self.copy: Copy | None = None  # the shared one, once a borrowed array has crossed

    def block_until_ready(self) -> "Datum":
        """`jax.block_until_ready` calls this."""
        jax.block_until_ready((self.cpu, self.gpu))
        return self


class Mover:
    """With no target there is no GPU, and `device` takes the CPU's part."""

    def __init__(self, target: Target | None, device: Any = None) -> None:
        self.gpu, self._target, self._device = target and target.gpu, target, device
        self._carriers = [carrier for _, carrier in carriers_of(target.profile)] if target else []
        self._hides_uint64 = bool(target and target.profile.plugin.hides_uint64)
        self._is_plain: dict[Any, bool] = {}

    @functools.cached_property
    def cpu(self) -> Any:
        return self._target.cpu if self._target else self._device

    def is_plain(self, dtype: Any) -> bool:
        """Whether a GPU program takes this type as it is."""
        if (plain := self._is_plain.get(dtype)) is None:
            hidden = self._hides_uint64 and dtype == np.uint64
            plain = self._is_plain[dtype] = not hidden and part_dtypes(dtype, self._carriers) == [dtype]
        return plain

    def part_count(self, dtype: Any) -> int:
        return len(part_dtypes(dtype, self._carriers))

    def borrow(self, array: Any, dtype: Any) -> Datum:
        """An argument or a constant, where it is."""
        if (devices := whole_on(array)) and array.dtype == dtype:
            if self.gpu in devices and self.is_plain(dtype):
                return Datum(dtype, gpu=(array,), borrowed=True)
            if self.cpu in devices:
                return Datum(dtype, cpu=array, borrowed=True)
        return Datum(dtype, host=np.asarray(fetch(array), dtype), borrowed=True)

    def to_host(self, datum: Datum) -> Any:
        if datum.host is None:
            if datum.cpu is not None:
                datum.host = fetch(datum.cpu)
            else:
                assert datum.gpu is not None
                parts = list(map(fetch, datum.gpu))
                datum.host = parts[0] if self.is_plain(datum.dtype) else self.join(parts, datum.dtype)
                COUNTERS.crossed(datum.host.nbytes)
        return datum.host

    def peek(self, datum: Datum) -> Any:
        """As `to_host`, but no copy is kept, in the datum or by JAX, and it counts as no crossing."""
        if datum.host is not None:
            return datum.host
        parts = list(map(fetch, (datum.gpu or ()) if datum.cpu is None else [datum.cpu]))
        return parts[0] if datum.cpu is not None or self.is_plain(datum.dtype) else self.join(parts, datum.dtype)

    def to_cpu(self, datum: Datum) -> Any:
        if datum.cpu is None:
            original = datum.gpu[0] if datum.borrowed and datum.gpu and self.is_plain(datum.dtype) else None
            (datum.cpu,) = self._crossed(datum, original, self._on_cpu)
        return datum.cpu

    def to_gpu(self, datum: Datum) -> Sequence[Any]:
        if datum.gpu is None:
            datum.gpu = self._crossed(datum, datum.cpu if datum.borrowed else None, self._on_gpu)
        return datum.gpu

    def keep_only_on_cpu(self, datum: Datum) -> None:
        if not datum.borrowed:
            self.to_cpu(datum)
            datum.gpu = datum.host = None

    def keep_only_on_gpu(self, datum: Datum) -> None:
        if not datum.borrowed and (datum.gpu is None or datum.cpu is not None or datum.host is not None):
            jax.block_until_ready(self.to_gpu(datum))  # the transfer holds its source
            datum.cpu = datum.host = None

    def _crossed(self, datum: Datum, original: Any, cross: Callable[[Any], list[Any]]) -> Sequence[Any]:
        """`original` is the array that someone else has too, and whose copy may be there already."""
        if original is None:
            return cross(self.to_host(datum))
        datum.copy = copy = copy_of(original)
        if (parts := copy.kept()) is None:
            parts = copy.parts = cross(self.to_host(datum))
        return parts

    def _on_cpu(self, host: Any) -> list[Any]:
        return [_put(host, self.cpu)]

    def _on_gpu(self, host: Any) -> list[Any]:
        COUNTERS.crossed(host.nbytes)
        return [_put(part, self.gpu) for part in self.split(host)]

    def split(self, host: Any) -> list[Any]:
        """The NumPy arrays that a GPU program takes for this one."""
        parts = [host]
        if self.is_plain(host.dtype):
            return parts
        for carrier in self._carriers:
            parts = [
                np.asarray(x)
                for whole in parts
                for x in (carrier.split(whole) if carrier.parts(whole.dtype) else [whole])
            ]
        return [part.view(np.int64) if self._hides_uint64 and part.dtype == np.uint64 else part for part in parts]

    def join(self, parts: Sequence[Any], dtype: Any) -> Any:
        return self._joined(iter(parts), dtype, 0)

    def _joined(self, parts: Iterator[Any], dtype: Any, level: int) -> Any:
        if level == len(self._carriers):
            return next(parts).view(dtype)
        if not (dtypes := self._carriers[level].parts(dtype)):
            return self._joined(parts, dtype, level + 1)
        inner = [self._joined(parts, np.dtype(x), level + 1) for x in dtypes]
        return np.asarray(self._carriers[level].join(inner, dtype))

    def hand_over(self, datum: Datum, device: Any) -> Any:
        """An uncommitted array on the device, which shares its buffer with no other."""
        if datum.borrowed:
            return _put(self.to_host(datum).copy(), device)
        if device is self.cpu:
            array = self.to_cpu(datum)
        else:
            array = self.to_gpu(datum)[0] if self.is_plain(datum.dtype) else _put(self.to_host(datum), device)
        datum.borrowed = True
        return array
