"""The bridge's machine code and table, read as data. test_runtime.py runs them."""

import ctypes
import errno
import platform
import shutil
import struct
import subprocess

import pytest

from metalsafe.bridge import memory, routines, table
from metalsafe.bridge.table import Entry

CODE = {name: code for name, code in vars(routines).items() if name.isupper() and isinstance(code, tuple)}
OWN = [0x1000 + 16 * index for index in range(97)]  # in place of the plugin's functions


def plugin_table(size=808, version=(0, 47), entries=OWN):
    return memory.keep(struct.pack(f"<Q24xii{len(entries)}Q", size, *version, *entries))


def words(address, count):
    return struct.unpack(f"<{count}Q", ctypes.string_at(address, 8 * count))


def test_every_word_is_what_an_assembler_makes_of_its_text(tmp_path):
    native = "as" if platform.machine() in ("arm64", "aarch64") else None
    assembler = shutil.which("aarch64-linux-gnu-as") or native or pytest.skip("there is no assembler for arm64")
    marker = 0x7E57C0DE  # finds the code in either an ELF or a Mach-O file
    instructions = [instruction for code in CODE.values() for instruction in code]
    (tmp_path / "code.s").write_text("".join([f".long {marker}\n", *(f"{text}\n" for _, text in instructions)]))
    subprocess.run([assembler, "code.s", "-o", "code.o"], cwd=tmp_path, check=True)
    _, _, assembled = (tmp_path / "code.o").read_bytes().partition(struct.pack("<I", marker))
    found = struct.unpack_from(f"<{len(instructions)}I", assembled)
    assert [(word, text) for word, (_, text) in zip(found, instructions)] == instructions


@pytest.mark.parametrize("name", sorted(CODE.keys() - {"LOAD_CONSTANTS"}))
def test_a_routine_finds_its_constants_and_does_not_run_into_them(name):
    routine = routines.assemble(CODE[name], 111, 222)
    offsets = [4 * index + int(text.partition(".+")[2]) for index, (_, text) in enumerate(routines.LOAD_CONSTANTS)]
    assert [struct.unpack_from("<Q", routine, offset)[0] for offset in offsets] == [111, 222]
    assert len(routine) == routines.SIZE
    assert CODE[name][-1][1] in ("ret", "br x16")


def test_the_new_table_keeps_the_plugins_functions_and_version():
    old = plugin_table()
    before = words(old, 5 + 97)
    new = words(table.extended(old), 5 + 512)
    assert words(old, 5 + 97) == before
    assert new[:5] == before[:5]
    changed = {index for index, entry in enumerate(new[5:]) if entry != (OWN[index] if index < 97 else 0)}
    assert changed == {4, 19, 22, 32, 33, 35, 36, 37, 38, 39, 49, 66, 92, 98, 100, 103, 110, 111, 113, 114}
    assert new[5 + Entry.Buffer_Memory] == OWN[Entry.Buffer_Device]
    send = ctypes.string_at(new[5 + Entry.Client_BufferFromHostBuffer], routines.SIZE)
    assert send == routines.assemble(routines.SEND_FROM_HOST, OWN[Entry.Client_BufferFromHostBuffer])


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"version": (0, 55)}, "version 0.55"),
        ({"size": 900}, "900 bytes"),
        ({"entries": [*OWN[:30], 0, *OWN[31:]]}, "entry 30 is empty"),
        (None, "there is none"),
    ],
)
def test_another_table_is_refused(changes, text):
    with pytest.raises(table.Unbridgeable, match=text):
        table.extended(changes and plugin_table(**changes))


def test_a_refused_page(monkeypatch):
    monkeypatch.setattr(memory._libc, "mprotect", lambda *_: (ctypes.set_errno(errno.EACCES), -1)[1])
    with pytest.raises(PermissionError, match=r"may not make a page executable \(Permission denied\)"):
        table.extended(plugin_table())
