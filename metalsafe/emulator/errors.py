"""What the emulator raises, besides the plugin's own errors."""


class MacWouldCrash(BaseException):
    """A Mac would lose the whole process here, so `except Exception` must not hide it."""


class EmulatorError(RuntimeError):
    """The emulator itself failed, which says nothing about the program."""
