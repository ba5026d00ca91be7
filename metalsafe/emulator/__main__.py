"""Runs a Python script as if on a Mac with a GPU plugin."""

import argparse
import importlib.util
import os
import runpy
import signal
import sys
import traceback
from types import FrameType
from typing import Any, get_args

from . import build, machines, settings
from .errors import EmulatorError, MacWouldCrash

WOULD_CRASH, CANNOT_EMULATE = 3, 4  # exit statuses; argparse's for a bad option is 2
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGTRAP)


def main(argv: list[str]) -> int:
    """Runs the script that `argv` names, prints a summary, and gives the exit status."""
    parser = _parser()
    options = parser.parse_args(argv)
    sys.path[0] = os.getcwd() if options.module else os.path.dirname(os.path.abspath(options.script))
    if options.module and not _is_module(options.script):
        parser.error(f"there is no module {options.script}")
    if not options.module and not os.path.exists(options.script):
        parser.error(f"there is no script {options.script}")
    try:
        chosen = settings.choose(options.plugin, options.macos, options.depth, dict(options.fault), options.chip)
        if options.machine is not None:
            os.environ[machines.VARIABLE] = options.machine
        machines.inherited()
    except ValueError as error:
        parser.error(str(error))
    if chosen.depth == "runtime":
        if options.machine:
            parser.error("--machine cannot be used with --depth runtime")
        return _run_on_runtime(parser, options, chosen)
    if options.extras:
        parser.error("--with needs --depth runtime")
    try:
        _prepare(chosen)
    except RuntimeError as error:
        _say(str(error))
        return CANNOT_EMULATE
    return _run(options.script, options.module, options.arguments, chosen)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m metalsafe.emulator", description=__doc__)
    parser.add_argument("--plugin", choices=settings.PLUGINS, help="the GPU plugin (default: jax-metal)")
    parser.add_argument("--macos", type=int, metavar="N", help="major version of macOS (default: 15; 26 for jax-graft)")
    parser.add_argument("--chip", help="the Mac's chip, such as M2 (default: unknown, with the defects of all)")
    parser.add_argument("--machine", help=f"invented speeds on a virtual clock: {', '.join(machines.MACHINES)}")
    parser.add_argument("--depth", choices=get_args(settings.Depth), default="values", help="how much to check")
    parser.add_argument(
        "--fault",
        action="append",
        default=[],
        type=_fault,
        metavar="OP=HOW",
        help=f"invent a defect, as in mps.sin=abort; HOW is one of {', '.join(get_args(settings.Fault))}",
    )
    parser.add_argument(
        "--with",
        action="append",
        default=[],
        dest="extras",
        metavar="PACKAGE",
        help="at depth runtime, fetch this package for arm64 too, as in orjson or jax==0.7.2",
    )
    parser.add_argument("-m", dest="module", action="store_true", help="the script is a module, as with python -m")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, default=[], help="passed on to the script")
    return parser


def _fault(text: str) -> tuple[str, Any]:
    op, equals, how = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form OP=HOW, as in mps.sin=abort")
    return op, how


def _is_module(name: str) -> bool:
    """Looks only for the outermost package, since importing it could start JAX before the stand-in is there."""
    package = name.partition(".")[0]
    return bool(package) and importlib.util.find_spec(package) is not None


def _prepare(chosen: settings.Settings) -> None:
    if chosen.needs_host:
        build.host_command()  # now, or a missing tool would pass for a failure of the script's first program
    if "jax" in sys.modules:
        from . import device

        device.install(**chosen.options)
    else:
        settings.announce(chosen)  # leaves the script free to set JAX's variables before it imports JAX


def _run(script: str, is_module: bool, arguments: list[str], chosen: settings.Settings) -> int:
    sys.argv = [script, *arguments]
    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except MacWouldCrash as crash:
        _say(f"on a Mac this would kill the process: {crash}\n{_users_frames(crash)}".rstrip())
        return WOULD_CRASH
    except EmulatorError as error:
        _say(str(error))
        return CANNOT_EMULATE
    except Exception as error:
        frames = error.__traceback__
        while frames and _is_launcher(frames.tb_frame):  # as Python itself would show it
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    finally:
        _say(_summary(chosen))
    return 0


def _run_on_runtime(parser: argparse.ArgumentParser, options: argparse.Namespace, chosen: settings.Settings) -> int:
    from .runtime import session

    arguments = [*(["-m"] if options.module else ["--"]), options.script, *options.arguments]
    try:
        with session.start(chosen, options.extras) as started:
            status = started.run(arguments)
            programs, runs = started.counts()
    except ValueError as error:
        parser.error(str(error))
    except EmulatorError as error:
        _say(str(error))
        return CANNOT_EMULATE
    if crashed := -status in _CRASHES:
        _say(f"on a Mac this would kill the process ({signal.Signals(-status).name})")
    title = f"the runtime of {chosen.plugin} {chosen.version} on macOS {chosen.macos}, with JAX {started.jax}"
    _say(f"{title}\n  GPU ({chosen.platform}): {_counted(programs, 'program')}, {_counted(runs, 'run')}")
    if status < 0:
        return WOULD_CRASH if crashed else 128 - status
    return CANNOT_EMULATE if status == session.HOST_GAP else status


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _is_launcher(frame: FrameType) -> bool:
    return frame.f_globals is globals() or frame.f_globals is vars(runpy)


def _users_frames(error: BaseException) -> str:
    """The traceback without the dozens of frames inside JAX, metalsafe and Python."""
    hidden = {"jax", "metalsafe", *sys.stdlib_module_names}
    kept = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals is not globals() and frame.f_globals.get("__name__", "").partition(".")[0] not in hidden
    ]
    return "".join(traceback.StackSummary.extract(iter(kept)).format())


def _summary(chosen: settings.Settings) -> str:
    compiled = getattr(sys.modules.get(f"{__package__}.device"), "compilations", [])
    programs = [program for program in compiled if program.has_arguments]
    total = sum(program.flops for program in programs)
    lines = [f"{chosen.plugin} {chosen.version} on macOS {chosen.macos}; each program counted once"]
    for label, platform in [(f"GPU ({chosen.platform})", chosen.platform), ("CPU", "cpu")]:
        flops = [program.flops for program in programs if program.platform == platform]
        share = f" ({sum(flops) / total:.0%})" if total else ""
        lines.append(f"  {label}: {_counted(len(flops), 'program')}, {sum(flops):,.0f} flops{share}")
    return "\n".join(lines)


def _say(message: str) -> None:
    sys.stdout.flush()
    print(f"emulator: {message}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
