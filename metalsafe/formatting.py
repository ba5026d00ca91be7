"""Figures and tables as people read them."""

import time
from collections.abc import Sequence


def _scaled(amount: float, units: Sequence[str]) -> str:
    for unit in units[:-1]:
        if amount < 999.5:
            return f"{amount:.{2 if amount < 10 else 3}g} {unit}"
        amount /= 1000
    return f"{amount:,.0f} {units[-1]}" if amount >= 10 else f"{amount:.2g} {units[-1]}"


def seconds_text(seconds: float) -> str:
    return _scaled(max(seconds * 1e6, 0.1), ("us", "ms", "s"))


def time_text(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def bytes_text(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB"))


def flops_text(count: float) -> str:
    return _scaled(count, ("flop", "kflop", "Mflop", "Gflop", "Tflop"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def table_text(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns, without those that only have a heading."""
    columns = [column for column in zip(*rows) if any(column[1:]) or len(rows) == 1]
    widths = [max(map(len, column)) for column in columns]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns))
