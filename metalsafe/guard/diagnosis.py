"""Decides on a program whose end results did not settle its check, and finds what is at fault."""

from collections.abc import Callable, Sequence
from typing import Any

from metalsafe.backend.lowering import GpuCode
from metalsafe.backend.transfers import Datum, Mover
from metalsafe.guard import bisection, history
from metalsafe.guard.answers import has_several_answers
from metalsafe.guard.bisection import Fault
from metalsafe.guard.child import Failure, Symptom
from metalsafe.guard.comparison import Comparison
from metalsafe.guard.history import Avoid
from metalsafe.guard.operations import OperationCheck, Unverifiable
from metalsafe.guard.paired_call import CpuSide
from metalsafe.reasons import Reason, Why

Data = Sequence[Datum]


def faults_in(code: GpuCode, cpu: CpuSide, inputs: Data, outputs: Data, *, samples: bool) -> tuple[Avoid, float]:
    """The operations to move, and the largest difference in any one operation."""
    mover, failure, block = Mover(code.target), Failure(Symptom.WRONG), code.block
    # The CPU's end results are not the only right ones if an operation has several, or float64 is narrowed.
    has_reference = not (samples or code.target.profile.narrows or any(map(has_several_answers, block.walk())))
    has_loop = any(op.name in ("while", "scan") for op in block.walk())
    is_wrong = has_loop and has_reference and cpu.is_wrong(inputs, outputs)
    if cpu.operations is None or cpu.operations.samples != samples:
        cpu.operations = OperationCheck(code, cpu.compiling, samples=samples)
    check: OperationCheck = cpu.operations
    try:
        results = check.run(inputs, every_trip=is_wrong)
    except Unverifiable as problem:
        return history.everything(block, Reason.of(Why.CANNOT_CHECK, problem=str(problem))), 0.0
    avoid: Avoid = {}
    for op in check.wrong:
        avoid |= {} if op in avoid else bisection.reasons(code, Fault([op], failure))
    if not avoid and not has_loop:
        # Each operation is right alone. That settles it, if this run gave the results that the user would get.
        comparison = Comparison(lambda number: mover.peek(outputs[number]), map(mover.peek, results))
        del results
        is_wrong = bool(comparison.unexplained) and has_reference and cpu.is_wrong(inputs, outputs)
        if not has_reference and comparison.gross > sum(value.size for value in block.outputs) / 2:
            avoid = history.everything(block, bisection.at_fault(code, failure))
    if not avoid and is_wrong:  # the plugin has fused some operations wrongly
        avoid = bisection.reasons(code, bisection.narrow(code, list(map(mover.peek, inputs)), failure, _end_results))
    if avoid and (store := code.target.store):
        history.convict(code, store, avoid)
        history.note_wrong(store, {op.name for op, reason in avoid.items() if reason.why != Why.FOLLOWS})
    return avoid, check.difference


def _end_results(code: GpuCode) -> Callable[[Sequence[Any] | None], Failure | None]:
    if code.repair.blocked:
        return lambda _: None
    cpu, on_gpu = CpuSide(code), code.compile(code.lower(), Mover(code.target))

    def test(arguments: Sequence[Any] | None) -> Failure | None:
        inputs = [Datum(array.dtype, array) for array in arguments or ()]
        return Failure(Symptom.WRONG) if cpu.is_wrong(inputs, on_gpu(inputs)) else None

    return test
