"""Memory that Python never frees, since jaxlib uses the bridge's table until the process has ended."""

import ctypes
import mmap
import os
import sys

_libc = ctypes.CDLL(None, use_errno=True)
_libc.calloc.restype = _libc.mmap.restype = ctypes.c_void_p
_libc.calloc.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_MAP_FAILED = ctypes.c_void_p(-1).value


def keep(data: bytes) -> int:
    """The address of a copy, which a zero byte follows."""
    if not (address := _libc.calloc(len(data) + 1, 1)):
        raise MemoryError
    return ctypes.memmove(address, data, len(data))


def keep_executable(code: bytes) -> int:
    """The address of a copy that can be run. Its page is never writable and executable at once."""
    page = _libc.mmap(None, len(code), mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
    if page == _MAP_FAILED:
        raise MemoryError
    ctypes.memmove(page, code, len(code))
    if _libc.mprotect(page, len(code), mmap.PROT_READ | mmap.PROT_EXEC):
        raise PermissionError(f"this Python may not make a page executable ({os.strerror(ctypes.get_errno())})")
    if sys.platform == "darwin":  # Linux does this in mprotect
        _libc.sys_icache_invalidate(ctypes.c_void_p(page), ctypes.c_size_t(len(code)))
    return page
