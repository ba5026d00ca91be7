"""A copy of jax-metal's table of PJRT functions, with what a later jaxlib needs added to it.

The plugin knows no memories, so the device's handle serves as its memory's too. jaxlib does not look inside a memory
of a plugin as old as this one. For the same reason the copy keeps the plugin's version: a later one would crash.
"""

import ctypes
import enum
import platform
import struct
from typing import Any

from metalsafe.bridge import memory, routines
from metalsafe.system.plugins import BRIDGE

_HEADER = struct.Struct("<Q24xii")  # the table's size, and the major and minor version of the interface
_OWN_ENTRIES = 97
_STATED_SIZE = _HEADER.size + 8 * (_OWN_ENTRIES - 1)  # the plugin leaves its last entry out of the count
_ROOM = 512  # entries. jaxlib reads beyond the stated size, where it must find zeros


class Entry(enum.IntEnum):
    """Positions in the table, under the names that pjrt_c_api.h gives them after "PJRT_"."""

    Plugin_Attributes = 4
    Client_AddressableDevices = 16
    Client_AddressableMemories = 19
    Client_BufferFromHostBuffer = 22
    Device_LocalHardwareId = 31
    Device_AddressableMemories = 32
    Device_DefaultMemory = 33
    Memory_Id = 35
    Memory_Kind = 36
    Memory_DebugString = 37
    Memory_ToString = 38
    Memory_AddressableByDevices = 39
    Executable_Serialize = 49
    Buffer_Device = 65
    Buffer_Memory = 66
    Buffer_CopyToDevice = 69
    TopologyDescription_Create = 82
    Buffer_CopyToMemory = 92


# Each of these has the same arguments as the plugin's function for a device.
_SERVED_BY = {
    Entry.Client_AddressableMemories: Entry.Client_AddressableDevices,
    Entry.Memory_Id: Entry.Device_LocalHardwareId,
    Entry.Buffer_Memory: Entry.Buffer_Device,
    Entry.Buffer_CopyToMemory: Entry.Buffer_CopyToDevice,
}
_REFUSAL = Entry.TopologyDescription_Create  # reads no argument, and answers UNIMPLEMENTED
# The plugin would serialize a Metal program as a CPU's. The others are later entries that jaxlib calls even if null.
_REFUSED = (Entry.Executable_Serialize, 98, 100, 103, 110, 111, 113, 114)


class Unbridgeable(Exception):
    """The text says why this plugin cannot be bridged in this process."""


def capsule_for(library: str) -> Any:
    """The new table for the plugin in this file, in the form that JAX registers."""
    try:
        get_api = ctypes.CDLL(library).GetPjrtApi
        get_api.restype = ctypes.c_void_p
        address = extended(get_api())
    except (OSError, AttributeError) as error:
        raise Unbridgeable(str(error)) from error
    if platform.machine() not in ("arm64", "aarch64"):
        raise Unbridgeable(f"its machine code is for arm64, and this Python is for {platform.machine()}")
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    return prototype(("PyCapsule_New", ctypes.pythonapi))(address, memory.keep(b"pjrt_c_api"), None)


def extended(address: int | None) -> int:
    """From the address of the plugin's table, which stays as it is, to that of the new one."""
    header, own = _read(address)
    added = _routines(own)
    code = memory.keep_executable(b"".join(added.values()))
    entries = dict(enumerate(own))
    entries |= {entry: own[other] for entry, other in _SERVED_BY.items()}
    entries |= dict.fromkeys(_REFUSED, own[_REFUSAL])
    entries |= {entry: code + routines.SIZE * index for index, entry in enumerate(added)}
    return memory.keep(header + struct.pack(f"<{_ROOM}Q", *(entries.get(index, 0) for index in range(_ROOM))))


def _read(address: int | None) -> tuple[bytes, tuple[int, ...]]:
    unexpected = f"the plugin's table of functions is not that of jax-metal {BRIDGE.plugin.version}"
    if not address:
        raise Unbridgeable(f"{unexpected}: there is none")
    header = ctypes.string_at(address, _HEADER.size)
    size, *version = _HEADER.unpack(header)
    if (size, *version) != (_STATED_SIZE, *BRIDGE.interface):
        raise Unbridgeable("{}: it has {} bytes and version {}.{}".format(unexpected, size, *version))
    entries = struct.unpack(f"<{_OWN_ENTRIES}Q", ctypes.string_at(address + _HEADER.size, 8 * _OWN_ENTRIES))
    if not all(entries):
        raise Unbridgeable(f"{unexpected}: its entry {entries.index(0)} is empty")
    return header, entries


def _routines(own: tuple[int, ...]) -> dict[Entry, bytes]:
    kind = b"device"
    text = routines.assemble(routines.GIVE_CONSTANTS_FOR_HANDLE, memory.keep(kind), len(kind))
    listed = routines.assemble(routines.GIVE_LIST_OF_HANDLE, memory.keep(bytes(8)), 1)
    send = own[Entry.Client_BufferFromHostBuffer]
    return {
        Entry.Plugin_Attributes: routines.assemble(routines.GIVE_CONSTANTS, _stablehlo_attribute(), 1),
        Entry.Client_BufferFromHostBuffer: routines.assemble(routines.SEND_FROM_HOST, send),
        Entry.Device_AddressableMemories: listed,
        Entry.Device_DefaultMemory: routines.assemble(routines.GIVE_HANDLE),
        Entry.Memory_Kind: text,
        Entry.Memory_DebugString: text,
        Entry.Memory_ToString: text,
        Entry.Memory_AddressableByDevices: listed,
    }


def _stablehlo_attribute() -> int:
    """A PJRT_NamedValue that makes jaxlib write programs in the old StableHLO that the plugin reads."""
    assert BRIDGE.plugin.stablehlo
    name, numbers = b"stablehlo_current_version", [int(part) for part in BRIDGE.plugin.stablehlo.split(".")]
    layout, list_of_int64 = struct.Struct("<7Q"), 2
    values = memory.keep(struct.pack("<3q", *numbers))
    return memory.keep(layout.pack(layout.size, 0, memory.keep(name), len(name), list_of_int64, values, len(numbers)))
