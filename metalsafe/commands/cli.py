"""The `metalsafe` command. It imports JAX only for the subcommands that need it."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from metalsafe import settings
from metalsafe.commands import comparing, running
from metalsafe.system import installation


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.command is None:
        parser.print_help()
        return 2
    try:
        if options.command is not _doctor:  # which reports a bad setting itself
            settings.current()
    except ValueError as error:
        return _fail(error)
    return options.command(options)


def _fail(problem: object) -> int:
    print(f"metalsafe: {problem}", file=sys.stderr)
    return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("metalsafe", description="Run JAX on a Mac's GPU with the CPU's result.")
    parser.add_argument("--version", action="version", version=f"metalsafe {installation.installed('metalsafe')}")
    parser.set_defaults(command=None)
    commands = parser.add_subparsers(title="commands")

    def add(function: object) -> argparse.ArgumentParser:
        name, text = getattr(function, "__name__", "")[1:], function.__doc__
        command = commands.add_parser(name, help=text, description=text)
        command.set_defaults(command=function)
        return command

    run = add(_run)
    run.add_argument("--emulate", action="store_true", help="on an emulated Mac; needs Linux")
    how = run.add_mutually_exclusive_group()
    how.add_argument("--plain", action="store_true", help="without metalsafe, on the bare plugin")
    how.add_argument("--compare", action="store_true", help="run it twice, and time it against the CPU alone")
    run.add_argument("-m", dest="module", action="store_true", help="the script is a module, as with python -m")
    emulator = _add_emulator_options(run)
    emulator.add_argument("--depth", help="how much to check: values (the default), compile, nothing or runtime")
    emulator.add_argument("--machine", help="place by the speeds of an invented machine, such as nimble or quick_gpu")
    emulator.add_argument(
        "--with", action="append", default=[], dest="extras", metavar="PACKAGE", help="at depth runtime, fetch this too"
    )
    run.add_argument("script")
    run.add_argument("arguments", nargs=argparse.REMAINDER, default=[], help="passed on to the script")
    add(_doctor).add_argument("--json", action="store_true", help="print the findings as JSON")
    selftest = add(_selftest)
    selftest.add_argument("--output", type=Path, default=Path("metalsafe-selftest.json"), metavar="FILE")
    selftest.add_argument("-k", default="", metavar="REGEX", help="only the rules whose names match")
    _add_emulator_options(selftest)
    add(_rules).add_argument("--markdown", action="store_true", help="print the page docs/rules.md")
    add(_forget)
    return parser


def _add_emulator_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("for the emulator")
    group.add_argument("--macos", type=int, metavar="N", help="the major version of macOS (default: 15)")
    group.add_argument("--plugin", help="the GPU plugin (default: jax-metal)")
    group.add_argument("--chip", help="the Mac's chip, such as M2 (default: unknown, with the defects of all)")
    group.add_argument("--fault", action="append", default=[], metavar="OP=HOW", help="invent one, as in mps.sin=abort")
    return group


def _run(options: argparse.Namespace) -> int:
    """run an unmodified script under metalsafe"""
    given = [(f"--{name}", getattr(options, name)) for name in ("macos", "plugin", "chip", "depth", "machine")]
    given += [*(("--fault", x) for x in options.fault), *(("--with", x) for x in options.extras)]
    flags = [f"{flag}={value}" for flag, value in given if value is not None]
    if flags and not options.emulate:
        return _fail(f"{flags[0].partition('=')[0]} needs --emulate")
    script = running.Script(options.script, options.module, options.arguments)
    if not script.exists():
        return _fail(f"there is no {'module' if script.is_module else 'script'} {script.name}")
    if options.compare:
        return comparing.compare(script, flags if options.emulate else None)
    return running.run(script, flags if options.emulate else None, plain=options.plain)


def _doctor(options: argparse.Namespace) -> int:
    """check this installation, and say how to mend it"""
    from metalsafe.commands import doctor

    return doctor.main(options.json)


def _selftest(options: argparse.Namespace) -> int:
    """try every rule on this machine's GPU, or on Linux on the emulator"""
    from metalsafe.commands.selftest import command

    try:
        only = re.compile(options.k)
    except re.error as error:
        return _fail(f"-k {options.k!r} is not a regular expression: {error}")
    if options.output.is_dir() or not options.output.absolute().parent.is_dir():
        return _fail(f"cannot write {options.output}: name a file in a folder that exists")
    faults = dict(fault.partition("=")[::2] for fault in options.fault)
    try:
        emulator = {"plugin": options.plugin, "macos": options.macos, "chip": options.chip, "faults": faults}
        return command.main(options.output, only, emulator)
    except (ValueError, RuntimeError) as error:  # the emulator's options, or its tools
        return _fail(error)


def _rules(options: argparse.Namespace) -> int:
    """list the rules, with each one's symptom, source and evidence"""
    from metalsafe.commands import listing

    print(listing.as_markdown() if options.markdown else listing.as_text())
    return 0


def _forget(_: argparse.Namespace) -> int:
    """clear what the guard and the selftest have learned"""
    from metalsafe.system import store

    try:
        count = store.forget(settings.current())
    except OSError as error:
        return _fail(f"cannot clear {store.root_of(settings.current())}: {error}")
    print(f"Removed {count} file{'s' * (count != 1)} from {store.root_of(settings.current())}")
    return 0
