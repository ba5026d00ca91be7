"""The sentence for each kind of reason."""

from metalsafe.formatting import seconds_text, time_text
from metalsafe.reasons import Reason, Why

_SENTENCES = {
    Why.NO_TYPE: "{plugin} has no {dtype}",
    Why.NO_LOWERING: "JAX cannot lower it for {plugin}",
    Why.UNTRUSTED: "{plugin} is not known to compute it right",
    Why.DEFECT: "{plugin} {symptom}",
    Why.CURE_FAILED: "its cure, {rule}, failed in `metalsafe selftest` on this machine",
    Why.UNREADABLE: "{problem}",
    Why.ENGINE_FAILED: "metalsafe failed to prepare it for the GPU, with {error}. That is a bug in metalsafe, so "
    "please report it, with the traceback that METALSAFE_REPORT=stderr prints",
    Why.SEVERAL_DEVICES: "it is spread over {count} devices, and there is one GPU",
    Why.BYPASSED: "it reached the compiler of {plugin} by a road on which metalsafe cannot repair it",
    Why.TOO_LONG: "it cannot be cut into GPU calls short enough that macOS would let them finish",
    Why.AT_FAULT: "{plugin} {symptom}, which no rule foresaw",
    Why.DIED: "an earlier process crashed while the GPU {activity} this program, and no trial has cleared it, so all "
    "of it is moved. Run once with METALSAFE_GUARD=probe to look for the operation at fault, or `metalsafe forget` to "
    "try the GPU again",
    Why.REMEMBERED: "{finding}",
    Why.CANNOT_PROBE: "it cannot be tried in a child process first: {problem}",
    Why.CANNOT_CHECK: "its result on the GPU cannot be compared with the CPU's: {problem}",
    Why.FOLLOWS: "it moves with the rest of its program",
    Why.PINNED: "it is inside metalsafe.on_cpu",
    Why.SETTING: "{setting}",
    Why.FASTER_ON_CPU: "this part is estimated to be faster on the CPU",
    Why.FASTER_ON_GPU: "this part is estimated to be faster on the GPU",
    Why.CALLBACK: "the GPU cannot call Python",
    Why.FLAGGED_CALLBACK: "it only sets a flag, unless it fires",
    Why.CALLS_BACK: "it calls back",
    Why.RUNS_AHEAD: "it stays on the GPU until a trip would call back, and the host does only that trip",
    Why.HOLDS_CPU_WORK: "it holds work for the CPU",
    Why.LONG_TRIPS: "it holds more work than one GPU call may take",
    Why.HOST_CONVERSION: "NumPy converts this float64 scalar",
}
_TIMES = {
    Why.FASTER_ON_CPU: "{cpu} there, {gpu} by way of the GPU",
    Why.FASTER_ON_GPU: "{gpu} here, {cpu} by way of the CPU",
}
_SCRIPT = " (for a bug report: "


def remembered(text: str) -> Reason:
    """The reason whose text this is."""
    finding, _, script = text.partition(_SCRIPT)
    reason = Reason.of(Why.REMEMBERED, finding=finding)
    return reason.with_details(script=script.removesuffix(")")) if script else reason


def reason_text(reason: Reason) -> str:
    sentence, details = _SENTENCES[reason.why].format_map(dict(reason.facts)), dict(reason.details)
    if "cpu" in details:
        sentence += f" ({_TIMES[reason.why].format_map({side: seconds_text(x) for side, x in details.items()})})"
    if "script" in details:
        sentence += f"{_SCRIPT}{details['script']})"
    if "since_call" in details:
        call = f"about call {details['since_call']:,}" if details["since_call"] else "an earlier run"
        sentence += (
            f". This call's result is right, but those since the program's last check are in doubt: that was in "
            f"{call}, at {time_text(details['since_time'])}"
        )
    return sentence
