"""Works out from Triton's intermediate code how many multiplications a launch gives to the tensor cores.

It follows the scalar integers of each program through its loops and branches, and adds up the shapes of its dots.
"""

import itertools
import math
import operator
import re
from typing import NamedTuple

_OPERATIONS = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": lambda a, b: int(a / b),
    "divui": operator.floordiv,
    "ceildivsi": lambda a, b: -(-a // b),
    "remsi": lambda a, b: int(math.fmod(a, b)),
    "remui": operator.mod,
    "minsi": min,
    "maxsi": max,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": operator.lshift,
    "shrsi": operator.rshift,
    "extsi": int,
    "extui": int,
    "trunci": int,
    "select": lambda condition, a, b: a if condition else b,
    "cmpi eq": operator.eq,
    "cmpi ne": operator.ne,
    "cmpi slt": operator.lt,
    "cmpi sle": operator.le,
    "cmpi sgt": operator.gt,
    "cmpi sge": operator.ge,
}
_NAME = r"%[\w#.$-]+"


class Statement(NamedTuple):
    text: str
    regions: list  # of statements: a loop's body, or each side of a branch

    @property
    def has_dot(self):
        return "tt.dot " in self.text or any(each.has_dot for region in self.regions for each in region)


def tensor_products(launch, compiled):
    """Returns the multiplications of the whole launch, with those of padding and those that several warps repeat.

    A program that returns early is counted as if it had not, and a branch on loaded data as its larger side.
    """
    steps = _steps(parse(compiled.asm["ttir"]))
    arguments = {f"%{name}": value for name, value in launch.arguments.items() if isinstance(value, int)}
    total = 0
    for program in itertools.product(*map(range, launch.grid)):
        values = arguments | {f"get_program_id {axis}": at for axis, at in zip("xyz", program, strict=True)}
        values |= {f"get_num_programs {axis}": count for axis, count in zip("xyz", launch.grid, strict=True)}
        total += _run(steps, values)
    return total * _repeats(compiled.asm["ttgir"])


def parse(code):
    """Returns the statements of intermediate code, with those of each region inside their owner."""
    top = []
    owners = [Statement("", [top])]
    for line in code.splitlines():
        line = re.sub(r" loc\((?:[^()]|\([^()]*\))*\)", "", line).strip()
        if line.startswith("}") and line.endswith("{"):
            owners[-1].regions.append([])
        elif line.startswith("}"):
            owners.pop()
        elif line and not line.startswith("#"):
            statement = Statement(line, [[]] if line.endswith("{") else [])
            owners[-1].regions[-1].append(statement)
            if statement.regions:
                owners.append(statement)
    return top


def _run(steps, values):
    return sum(step(values) or 0 for step in steps)


def _steps(statements):
    """Returns a function for each statement that matters. It updates the values, and returns its multiplications."""
    return [step for step in map(_step, statements) if step]


def _step(statement):
    text = statement.text
    if statement.regions:
        return _region_step(statement) if statement.has_dot else None
    if "tt.dot " in text:
        left, right = (_shape(each) for each in re.findall(r"tensor<([^>]*)>", text)[:2])
        return lambda _: math.prod(left) * right[-1]
    if "tensor<" in text:
        return None
    if found := re.match(rf"({_NAME}) = arith\.constant (-?\d+) : i", text):
        return lambda values: values.update({found[1]: int(found[2])})
    if found := re.match(rf"({_NAME}) = tt\.(get_\w+ [xyz])", text):
        return lambda values: values.update({found[1]: values[found[2]]})
    if (found := re.match(rf"({_NAME}) = arith\.(cmpi \w+|\w+)", text)) and found[2] in _OPERATIONS:
        result, *operands = re.findall(_NAME, text)

        def compute(values):
            known = [values.get(name) for name in operands]
            values[result] = None if None in known else _OPERATIONS[found[2]](*known)

        return compute
    return None


def _region_step(statement):
    regions = [_steps(region) for region in statement.regions]
    if loop := re.search(rf"scf\.for ({_NAME}) = ({_NAME}) to ({_NAME}) step ({_NAME})", statement.text):
        index, *names = loop.groups()

        def iterate(values):
            bounds = [values.get(name) for name in names]
            assert None not in bounds, f"the arguments and the grid do not give the bounds of {statement.text}"
            return sum(_run(regions[0], values | {index: at}) for at in range(*bounds))

        return iterate
    if branch := re.search(rf"scf\.if ({_NAME})", statement.text):

        def choose(values):
            condition = values.get(branch[1])
            if condition is None:
                return max(_run(region, values) for region in regions)
            return sum(_run(region, values) for region in (regions[:1] if condition else regions[1:]))

        return choose
    assert statement.text.startswith(("module", "tt.func")), f"the dots cannot be counted in {statement.text}"
    return lambda values: _run(regions[0], values)


def _repeats(code):
    """Returns how many warps compute the same part of a dot, as they do where a tile is too small for them all."""
    repeats = [1]
    for result, layout in re.findall(r"(?:tt\.dot|warp_group_dot) .*-> tensor<([^,]*), (#\w+)>", code):
        found = re.search(rf"^{layout} = .*warpsPerCTA = \[(.*?)\].*instrShape = \[(.*?)\]", code, re.MULTILINE)
        if found:
            warps, instruction = (list(map(int, each.split(","))) for each in found.groups())
            sizes = zip(warps, instruction, _shape(result), strict=False)
            repeats.append(math.prod(max(1, count * each // size) for count, each, size in sizes))
    return max(repeats)


def _shape(tensor):
    """Returns the sizes in a type such as 16x64xf32."""
    return [int(size) for size in re.findall(r"(\d+)x", tensor)]
