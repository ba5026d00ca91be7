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
from metalsafe.guard.paired_call import Agreement, CpuSide
from metalsafe.reasons import Reason, Why


def faults_in(
    code: GpuCode, cpu: CpuSide, inputs: Sequence[Datum], outputs: Sequence[Datum], agreement: Agreement | None
) -> tuple[Avoid, float]:
    """The operations to move, and the largest difference. With no `agreement`, it checks a sample."""
    mover, failure, block = Mover(code.target), Failure(Symptom.WRONG), code.block
    # The CPU's end results are not the only right ones if an operation has several, or float64 is narrowed.
    is_free = code.target.profile.narrows or any(map(has_several_answers, block.walk()))
    is_wrong = bool(agreement and agreement.is_wrong and not is_free)
    if cpu.operations is None or cpu.operations.samples != (agreement is None):
        cpu.operations = OperationCheck(code, cpu.compiling, samples=agreement is None)
    check: OperationCheck = cpu.operations
    try:
        results = check.run(inputs, every_trip=is_wrong)
    except Unverifiable as problem:
        return history.everything(block, Reason.of(Why.CANNOT_CHECK, problem=str(problem))), 0.0
    if check.wrong:
        avoid: Avoid = {}
        for op in check.wrong:
            avoid |= {} if op in avoid else bisection.reasons(code, Fault([op], failure))
    elif is_wrong:  # each operation is right alone, so the plugin has fused some wrongly
        avoid = bisection.reasons(code, bisection.narrow(code, list(map(mover.peek, inputs)), failure, _end_results))
    elif agreement is None and not any(op.blocks for op in block.ops) and _mostly_differ(results, outputs, mover):
        avoid = history.everything(block, bisection.at_fault(code, failure))
    else:
        return {}, agreement.difference if agreement else check.difference
    assert code.target.store is not None
    history.convict(code, code.target.store, avoid)
    history.note_wrong(code.target.store, {op.name for op, reason in avoid.items() if reason.why != Why.FOLLOWS})
    return avoid, 0.0


def _end_results(code: GpuCode) -> Callable[[Sequence[Any] | None], Failure | None]:
    if code.repair.blocked:
        return lambda _: None
    cpu, on_gpu = CpuSide(code), code.compile(code.lower(), Mover(code.target))

    def test(given: Sequence[Any] | None) -> Failure | None:
        inputs = [Datum(array.dtype, array) for array in given or ()]
        arguments = cpu.arguments(inputs)
        is_wrong = cpu.compare(arguments, on_gpu(inputs), cpu.run(arguments)[0]).is_wrong
        return Failure(Symptom.WRONG) if is_wrong else None

    return test


def _mostly_differ(checked: Sequence[Datum], outputs: Sequence[Datum], mover: Mover) -> bool:
    """Whether the results that the user would get are not those of the run whose operations were checked."""
    differing = total = 0
    for first, second in zip(checked, outputs):
        expected = mover.peek(first)
        comparison = Comparison(lambda _, datum=second: mover.peek(datum), [expected])  # type: ignore[misc]
        differing += comparison.visible[0] * (comparison.difference > 0.25)
        total += expected.size
    return differing > total / 2
