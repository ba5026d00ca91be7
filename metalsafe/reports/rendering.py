"""Steps and rules as tables, for a terminal or a notebook."""

import collections
import html
import textwrap
from collections.abc import Iterator, Sequence

from metalsafe.formatting import bytes_text, counted, flops_text, table_text
from metalsafe.ir.source_lines import Place
from metalsafe.reasons import Reason
from metalsafe.reports.steps import Note, Stage, current

_NOTES_SHOWN, _PLACES_SHOWN, _ROWS_SHOWN = 3, 2, 60
Table = list[list[str]]


def step_table(stages: Sequence[Stage], *, is_chosen: bool) -> Table:
    """`is_chosen` says that the whole program is on the CPU for being faster there."""
    rows = list(_rows(stages, 0, is_chosen))
    if len(rows) > _ROWS_SHOWN:
        rows[_ROWS_SHOWN:] = [["...", "", "", "", "", f"{len(rows) - _ROWS_SHOWN} more rows in to_dict()"]]
    return [["Device", "Step", "Work", "Crosses", "Line", "Why"], *rows]


def as_text(headline: str, tables: Sequence[Table], advice: str | None) -> str:
    last = [textwrap.fill(f"Advice: {advice}", 100)] if advice else []
    return "\n\n".join([headline, *map(table_text, tables), *last])


def as_html(headline: str, tables: Sequence[Table], advice: str | None) -> str:
    def row(cells: list[str], tag: str) -> str:
        style = "text-align: left; white-space: pre-wrap"
        return "<tr>" + "".join(f'<{tag} style="{style}">{html.escape(cell)}</{tag}>' for cell in cells) + "</tr>"

    parts = [f"<p><b>{html.escape(line)}</b></p>" for line in headline.splitlines()]
    for head, *rows in tables:
        parts.append(f"<table>{row(head, 'th')}{''.join(row(cells, 'td') for cells in rows)}</table>")
    return "".join([*parts, *([f"<p><b>Advice:</b> {html.escape(advice)}</p>"] if advice else [])])


def share_text(share: float) -> str:
    """Never rounds to all or none."""
    return ">99%" if 0.99 < share < 1 else "<1%" if 0 < share < 0.01 else f"{share:.0%}"


def _rows(stages: Sequence[Stage], depth: int, is_chosen: bool = False) -> Iterator[list[str]]:
    for stage in current(stages):
        what = counted(stage.operations, "operation") if stage.kind == "segment" else stage.kind
        what += f" of {stage.trips:,} trips" if stage.trips > 1 else ""
        crossing = [f"{bytes_text(n)} {way}" for n, way in ((stage.bytes_in, "in"), (stage.bytes_out, "out")) if n]
        work = flops_text(stage.flops) if stage.kind == "segment" else ""
        whys = _whys(stage.notes)
        unexplained = "too little work to pay for a crossing" * (stage.device == "CPU")
        unexplained = "the whole program is faster on the CPU" if is_chosen else unexplained
        unexplained = "it was faster there when both were timed" if stage.choice and unexplained else unexplained
        first, *others = whys or [(str(stage.place or ""), unexplained)]
        yield ["  " * depth + stage.device, what, work, ", ".join(crossing), *first]
        yield from (["", "", "", "", *why] for why in others)
        yield from _rows(stage.steps, depth + 1)


def _whys(notes: Sequence[Note]) -> list[tuple[str, str]]:
    """A place and a text for each reason."""
    by_reason: dict[Reason, list[Note]] = {}
    for note in notes:
        by_reason.setdefault(note.reason.kind, []).append(note)
    whys = []
    for first, *others in list(by_reason.values())[:_NOTES_SHOWN]:
        more = f" (and {counted(len(others), 'more place')})" if others else ""
        whys.append((str(first.place), f"{first.operation}: {first.text}{more}"))
    hidden = len(by_reason) - _NOTES_SHOWN
    return whys + [("", f"and {counted(hidden, 'more reason')}")] * (hidden > 0)


def rule_table(rules: collections.Counter[tuple[str, Place]]) -> list[list[str]]:
    by_rule: dict[str, collections.Counter[Place]] = collections.defaultdict(collections.Counter)
    for (name, place), count in rules.items():
        by_rule[name][place] += count
    rows = [["Rule", "Times", "Where"]]
    for name, places in sorted(by_rule.items(), key=lambda item: -item[1].total()):
        shown = ", ".join(str(place) for place, _ in places.most_common(_PLACES_SHOWN))
        more = f" and {len(places) - _PLACES_SHOWN} more" if len(places) > _PLACES_SHOWN else ""
        rows.append([name, f"{places.total():,}", shown + more])
    return rows
