"""Decides where each operation runs: on the GPU, on the CPU or driven by the host, and why."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from metalsafe.backend import costs
from metalsafe.backend.target import Target
from metalsafe.fallbacks.planning.grouping import Graph, Group, Where
from metalsafe.ir.effects import Calls, block_calls, calls, has_effects
from metalsafe.ir.nodes import CALLBACKS, Block, Op, Value
from metalsafe.reasons import FAULTS, Reason, Why
from metalsafe.rewrites.repair import Repair

# Cheaper to compute again from constants than to move.
_REMADE = frozenset({"broadcast_in_dim", "iota", "convert_element_type", "reshape", "squeeze"})


@dataclasses.dataclass(frozen=True)
class Choice:
    where: Where
    gpu: float | None  # seconds as part of a GPU program, if it can be one
    cpu: float
    host: float = 0.0
    optional: bool = False  # it may be moved to the CPU for speed


@dataclasses.dataclass(frozen=True)
class Layout:
    groups: list[Group]
    remade: list[Op]  # in no group: each segment that needs one computes it
    seconds: float


class Placer:
    def __init__(self, target: Target, repair: Repair, avoid: Mapping[Op, Reason]) -> None:
        self.target, self._machine = target, target.machine
        self.blocked = {op: reason for op, reason in repair.blocked.items() if op.name not in CALLBACKS} | dict(avoid)
        self._optional = repair.optional if target.weighs_costs else set()
        self._avoided = avoid
        self._gpu_seconds = self._machine.on_gpu(repair.block)
        self._choices: dict[Op, Choice] = {}
        self._layouts: dict[tuple[Block, bool], Layout] = {}

    def choice(self, op: Op) -> Choice:
        if op not in self._choices:
            self._choices[op] = self._for_blocks(op) if op.blocks else self._for_one(op)
        return self._choices[op]

    def _for_one(self, op: Op) -> Choice:
        machine = self._machine
        if op.name in CALLBACKS:
            return Choice(Where.HOST, 0.0, machine.callback, machine.callback + machine.crossing)
        if is_host_conversion(op) and op in self.blocked and op not in self._avoided:
            return Choice(Where.HOST, None, 0.0)
        if op in self.blocked:
            return Choice(Where.CPU, None, machine.on_cpu(op))
        gpu, cpu = self._gpu_seconds.get(op, 0.0), machine.on_cpu(op)
        return Choice(Where.GPU, gpu, cpu, optional=op in self._optional or self._is_slow(gpu, cpu))

    def _is_slow(self, gpu: float, cpu: float) -> bool:
        """With measured rates any work may move, and not only that which takes an optional rule."""
        return self.target.measures_speed and gpu > cpu + self._machine.gpu.call + self._machine.crossing

    def _for_blocks(self, op: Op) -> Choice:
        machine, frequency = self._machine, calls(op)
        # A branch that calls back is taken to be rare, and is never part of a GPU program.
        usual = [
            x for x in op.blocks if op.name != "cond" or frequency != Calls.SOMETIMES or block_calls(x) < Calls.ALWAYS
        ]
        inner = [self.choice(x) for block in usual for x in block.ops]
        times = 1 / len(usual) if op.name == "cond" else costs.trips(op)
        cpu = machine.cpu.of_control(op) + times * sum(choice.cpu for choice in inner)
        if op.site and op.site.pinned:
            return Choice(Where.CPU, None, cpu)
        optional, gpu = any(choice.optional for choice in inner), None
        if op not in self.blocked and all(choice.gpu is not None for choice in inner):
            gpu = machine.gpu.of_control(op) + times * sum(choice.gpu or 0.0 for choice in inner)
            optional = optional or self._is_slow(gpu, cpu)
        if gpu is not None and frequency != Calls.ALWAYS and not optional:
            return Choice(Where.HOST if has_effects(op) else Where.GPU, gpu, cpu, gpu)
        layouts = [self.layout(block) for block in usual]
        host = times * sum(layout.seconds for layout in layouts) + costs.trips(op) * machine.cpu.call
        moves_nothing = all(group.where == Where.GPU for layout in layouts for group in layout.groups)
        if gpu is not None and frequency != Calls.ALWAYS and (gpu <= host or moves_nothing):
            if not has_effects(op):
                return Choice(Where.GPU, gpu, cpu, gpu, optional)
            return Choice(Where.HOST if gpu <= cpu else Where.CPU, gpu, cpu, gpu, optional)
        if self.target.weighs_costs:
            drives = host < cpu + machine.cpu.call or (op.name == "cond" and gpu is not None and not optional)
        else:
            drives = gpu is not None or any(self._is_worth_the_gpu(x) for x in op.walk())
        return Choice(Where.HOST if drives else Where.CPU, gpu, cpu, host, optional)

    def _is_worth_the_gpu(self, op: Op) -> bool:
        """More than the counting and testing of a loop whose work is all on the CPU."""
        return not op.blocks and op not in self.blocked and any(x.size > 2 or x.dtype.kind == "f" for x in op.outputs)

    def layout(self, block: Block, *, careful: bool = False, is_condition: bool = False) -> Layout:
        """With `careful`, every operation that may call back is driven by the host: one is about to."""
        key = block, careful or is_condition
        if key not in self._layouts:
            self._layouts[key] = self._best_layout(block, careful, is_condition)
        return self._layouts[key]

    def _best_layout(self, block: Block, careful: bool, is_condition: bool) -> Layout:
        choices = {op: self.choice(op) for op in block.ops}
        calling = {op for op in block.ops if calls(op)}
        where = {op: choice.where for op, choice in choices.items()}
        where.update((op, Where.HOST) for op in calling if careful and where[op] == Where.GPU)
        remade = self._remade(block, where)
        ops = [op for op in block.ops if op not in remade]
        graph = Graph(ops, [op for op in ops if op in calling or has_effects(op)])
        optional = [op for op in ops if choices[op].optional and where[op] == Where.GPU]
        fixed = self._machine.gpu.call + self._machine.crossing
        slow = [op for op in optional if (choices[op].gpu or 0.0) > choices[op].cpu + fixed]
        candidates = [[], *([optional] if optional else []), *([slow] if 0 < len(slow) < len(optional) else [])]
        layouts = []
        for moved in candidates:
            groups = self._grouped(graph, where | dict.fromkeys(moved, Where.CPU), set(block.outputs), is_condition)
            layouts.append(Layout(groups, list(remade), self._seconds(block, graph, groups)))
        return min(layouts, key=lambda layout: layout.seconds)

    def _remade(self, block: Block, where: Mapping[Op, Where]) -> dict[Op, None]:
        whole = {*block.outputs, *(x for op in block.ops if where[op] == Where.HOST for x in op.reads())}
        remade: dict[Op, None] = {}
        for op in block.ops:
            cheap = op.name in _REMADE and where[op] == Where.GPU and op.output not in whole
            if cheap and all(x.constant is not None or x.maker in remade for x in op.inputs):
                remade[op] = None
        return remade

    def _grouped(self, graph: Graph, where: dict[Op, Where], results: set[Value], is_condition: bool) -> list[Group]:
        """Groups the operations, and leaves on the CPU those runs that would not pay for their crossings."""
        groups = graph.groups(where)
        # What the guard moves is moved alone, since the user chose the GPU for the rest.
        on_cpu = [op for op in graph.ops if where[op] == Where.CPU and not self._is_avoided(op)]
        if not self.target.weighs_costs or not (on_cpu or is_condition):
            return groups

        def between_cpu_work(island: Sequence[Op]) -> bool:
            sides = (graph.before, graph.after)
            return all(any(where[x] == Where.CPU for op in island for x in side[op]) for side in sides)

        for whole_groups in (False, True):
            runs = [group for group in groups if group.where == Where.GPU]
            if whole_groups:
                parts = [group.ops for group in runs]
            else:
                parts = [island for group in runs for island in graph.islands(group) if between_cpu_work(island)]
            if moved := [op for part in parts if not self._pays(part, graph, where, results) for op in part]:
                where.update(dict.fromkeys(moved, Where.CPU))
                groups = graph.groups(where)
        return groups

    def fault_in(self, op: Op) -> Reason | None:
        """What the guard has found against this operation itself."""
        reason = self._avoided.get(op)
        return reason if reason and reason.why in FAULTS else None

    def _is_avoided(self, op: Op) -> bool:
        return bool(self._avoided) and any(inner in self._avoided for inner in op.walk())

    def _pays(self, ops: Sequence[Op], graph: Graph, where: Mapping[Op, Where], results: set[Value]) -> bool:
        """Whether running these on the GPU gains more than the call and the crossings that it adds."""
        machine, inside = self._machine, set(ops)

        def is_on_gpu(value: Value) -> bool:
            return where[value.maker] == Where.GPU if value.maker in where else self._lives_on_gpu(value)  # type: ignore[index]

        # Bytes that cross if they stay, less those that cross if they move.
        operands = {x for op in ops for x in graph.reads[op] if x.maker not in inside and not x.foldable}
        added = sum(-x.nbytes if is_on_gpu(x) else x.nbytes for x in operands)
        for op in ops:
            sides = {where[user] == Where.GPU for user in graph.after[op] if user not in inside}
            sides.update(self._lives_on_gpu(x) for x in op.outputs if x in results)
            added += sum(x.nbytes for x in op.outputs) * ((False in sides) - (True in sides))
        gain = sum(choice.cpu - (choice.gpu or 0.0) for choice in map(self.choice, ops))
        return gain > machine.gpu.call + machine.crossing + added / machine.transfer_bandwidth

    def _lives_on_gpu(self, value: Value) -> bool:
        return self.target.profile.holds(value.dtype)

    def _seconds(self, block: Block, graph: Graph, groups: Sequence[Group]) -> float:
        machine = self._machine
        moved = sum(self.bytes_in(block, groups, graph.reads).values())
        total = moved / machine.transfer_bandwidth
        for group in groups:
            total += self.group_seconds(group)
            if group.where == Where.GPU and (len(groups) > 1 or moved):
                total += machine.crossing
        return total

    def group_seconds(self, group: Group) -> float:
        choices = list(map(self.choice, group.ops))
        if group.where == Where.GPU:
            return self._machine.gpu.call + sum(choice.gpu or 0.0 for choice in choices)
        if group.where == Where.CPU:
            return self._machine.cpu.call + sum(choice.cpu for choice in choices)
        return choices[0].host

    def bytes_in(
        self, block: Block, groups: Sequence[Group], reads: Mapping[Op, Sequence[Value]] | None = None
    ) -> dict[Group | None, int]:
        """The bytes that cross between the devices before each group, and under None for the block's results."""
        sides = {x: {self._lives_on_gpu(x)} for x in block.inputs}

        def fetch(values: Iterable[tuple[Value, bool]]) -> int:
            total = 0
            for value, to_gpu in values:
                if value in sides and to_gpu not in sides[value]:
                    sides[value].add(to_gpu)
                    total += value.nbytes
            return total

        moved: dict[Group | None, int] = {}
        for group in groups:
            driven = group.where == Where.HOST and bool(group.ops[0].blocks)  # its own plans count its crossings
            to_gpu = group.where == Where.GPU
            moved[group] = (
                0 if driven else fetch((x, to_gpu) for op in group.ops for x in (reads[op] if reads else op.reads()))
            )
            sides.update((x, {self._lives_on_gpu(x) if driven else to_gpu}) for op in group.ops for x in op.outputs)
        moved[None] = fetch((x, self._lives_on_gpu(x)) for x in block.outputs)
        return moved

    def bytes_between(self, groups: Sequence[Group]) -> int:
        """Those that cross from one group to another, wherever the block's arguments and results are."""
        on_gpu = {x: group.where == Where.GPU for group in groups for op in group.ops for x in op.outputs}
        reads = ((x, group.where == Where.GPU) for group in groups for op in group.ops for x in op.reads())
        return sum(x.nbytes for x in {x for x, side in reads if on_gpu.get(x, side) != side})

    def reasons(self, group: Group) -> dict[Op, Reason]:
        """The operations that put a group on the CPU, and why. The others only follow them."""
        ops = [op for outer in group.ops for op in outer.walk()]
        found = {op: self.blocked[op] for op in ops if op in self.blocked and (not op.blocks or op in self._avoided)}
        movable = [op for op in group.ops if self.choice(op).gpu is not None and op not in self.blocked]
        if any(self.choice(op).optional for op in movable):
            gpu, cpu = self._both_ways(movable)
            if gpu + (crossing := self._crossing(movable)) > cpu:
                found[_heaviest(movable)] = Reason(Why.FASTER_ON_CPU).with_details(cpu=cpu, gpu=gpu + crossing)
        return {op: reason for op, reason in found.items() if reason.why != Why.FOLLOWS}

    def chosen_for_gpu(self, group: Group) -> dict[Op, Reason]:
        """Why the part of a GPU group that the CPU could have taken stays, if there is one."""
        if not (optional := [op for op in group.ops if self.choice(op).optional]):
            return {}
        (gpu, cpu), crossing = self._both_ways(optional), self._crossing(optional)
        reason = Reason(Why.FASTER_ON_GPU).with_details(gpu=gpu, cpu=cpu + crossing)
        return {_heaviest(optional): reason} if gpu < cpu + crossing else {}

    def _both_ways(self, ops: Sequence[Op]) -> tuple[float, float]:
        choices = list(map(self.choice, ops))
        return sum(choice.gpu or 0.0 for choice in choices), sum(choice.cpu for choice in choices)

    def _crossing(self, ops: Sequence[Op]) -> float:
        """What it adds to run these on another device than their neighbours."""
        inside, machine = set(ops), self._machine
        operands = {x for op in ops for x in op.reads() if x.maker not in inside and not x.foldable}
        return machine.gpu.call + machine.crossing + 2 * sum(x.nbytes for x in operands) / machine.transfer_bandwidth


def _heaviest(ops: Sequence[Op]) -> Op:
    return max(ops, key=costs.flops)


def is_host_conversion(op: Op) -> bool:
    """Under x64 a Python number arrives as a 64-bit scalar, which NumPy can convert without a CPU program."""
    if op.name != "convert_element_type" or op.output.shape or op.inputs[0].maker or (op.site and op.site.pinned):
        return False
    return op.inputs[0].dtype == np.float64 and (op.output.dtype.kind == "f" or op.output.dtype.name == "bfloat16")
