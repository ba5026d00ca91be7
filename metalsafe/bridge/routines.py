"""The bridge's arm64 machine code. tests/bridge compares each word with what an assembler makes of its text.

These cannot be Python callbacks: jaxlib calls some for every result, and Ctrl-C inside one would abort the process.

An entry of a PJRT table takes one pointer, in x0, to a structure of arguments and results. It returns an error, or 0.
The numbers below are offsets into those structures, as XLA's pjrt_c_api.h lays them out. A routine touches only x0, x1,
x16 and x17, which no caller expects to survive on macOS or on Linux.
"""

import struct

Code = tuple[tuple[int, str], ...]  # each instruction's word and its assembly

SIZE = 48  # bytes: up to eight instructions, and then two constants

# Every routine starts so. The offsets count from the instruction itself, and reach the routine's last 16 bytes.
LOAD_CONSTANTS: Code = (
    (0x58000110, "ldr x16, .+32"),
    (0x58000131, "ldr x17, .+36"),
)
_SUCCEED: Code = (
    (0xD2800000, "mov x0, #0"),
    (0xD65F03C0, "ret"),
)

# For an entry that takes nothing, and gives a pointer and a count: the constants.
GIVE_CONSTANTS: Code = ((0xA9014410, "stp x16, x17, [x0, #16]"), *_SUCCEED)

# The same for an entry that takes a handle first, which does not matter.
GIVE_CONSTANTS_FOR_HANDLE: Code = ((0xA901C410, "stp x16, x17, [x0, #24]"), *_SUCCEED)

# Gives back the handle that it got.
GIVE_HANDLE: Code = (
    (0xF9400801, "ldr x1, [x0, #16]"),
    (0xF9000C01, "str x1, [x0, #24]"),
    *_SUCCEED,
)

# Gives a list of just the handle that it got. The constants are a cell for that list, and 1.
GIVE_LIST_OF_HANDLE: Code = (
    (0xF9400801, "ldr x1, [x0, #16]"),
    (0xF9000201, "str x1, [x16]"),
    *GIVE_CONSTANTS_FOR_HANDLE,
)

# Changes the arguments of PJRT_Client_BufferFromHostBuffer, and goes on to the plugin's own: the first constant.
SEND_FROM_HOST: Code = (
    # host_buffer_semantics = kImmutableOnlyDuringCall. Otherwise the plugin reads the NumPy array after it has
    # returned, when the program may have changed it.
    (0xB900481F, "str wzr, [x0, #72]"),
    (0xF9402C01, "ldr x1, [x0, #88]"),  # memory
    (0xB4000041, "cbz x1, .+8"),  # if there is one,
    (0xA9057C01, "stp x1, xzr, [x0, #80]"),  # device = memory, and memory = NULL
    (0xD61F0200, "br x16"),
)


def assemble(code: Code, first: int = 0, second: int = 0) -> bytes:
    """A whole routine, which finds `first` in x16 and `second` in x17."""
    words = [word for word, _ in LOAD_CONSTANTS + code]
    return struct.pack("<8I2Q", *words, *[0] * (8 - len(words)), first, second)
