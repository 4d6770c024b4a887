"""Follows a launch's programs through Triton's intermediate code, to learn which dots they execute.

It computes the scalar integers, which decide loops and branches. Of a tensor it knows only whether it is all zeros.
A program that returns early is followed as if it had not, and a branch on loaded data takes its side with more dots.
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
    "cmpi eq": operator.eq,
    "cmpi ne": operator.ne,
    "cmpi slt": operator.lt,
    "cmpi sle": operator.le,
    "cmpi sgt": operator.gt,
    "cmpi sge": operator.ge,
}
_NAME = r"%[\w#.$-]+"
_ZEROS = object()  # the value of a tensor of zeros. None is that of anything unknown.
_YIELDED = "yielded"


class Dot(NamedTuple):
    products: int
    inputs: int  # that each of its sums gains
    from_zero: bool  # or it adds to earlier sums


class _Statement(NamedTuple):
    text: str
    regions: list  # of statements: a loop's body, or each side of a branch


def tensor_products(launch, compiled):
    """Returns the multiplications of the whole launch, with those of padding and those that several warps repeat."""
    programs = itertools.product(*map(range, launch.grid))
    total = sum(dot.products for dots in _follow(launch, compiled, programs) for dot in dots)
    return total * _repeats(compiled.asm["ttgir"])


def split_lengths(launch, compiled):
    """Returns each number of inputs that is summed from zero, in the programs along the grid's three axes."""
    across, down, deep = map(range, launch.grid)
    programs = {*((x, 0, 0) for x in across), *((0, y, 0) for y in down), *((0, 0, z) for z in deep)}
    lengths = []
    for dots in _follow(launch, compiled, programs):
        for dot in dots:
            lengths.append(dot.inputs if dot.from_zero else lengths.pop() + dot.inputs)
    return sorted(set(lengths))


def shape_of(tensor):
    """Returns the sizes in a type such as 16x64xf32."""
    return [int(size) for size in re.findall(r"(\d+)x", tensor.partition(",")[0])]


def _follow(launch, compiled, programs):
    """Yields the list of each program's dots."""
    steps = _steps(_parse(compiled.asm["ttir"]))
    arguments = {f"%{name}": value for name, value in launch.arguments.items() if isinstance(value, int)}
    arguments |= {f"get_num_programs {axis}": count for axis, count in zip("xyz", launch.grid, strict=True)}
    for program in programs:
        yield _run(steps, arguments | {f"get_program_id {axis}": at for axis, at in zip("xyz", program, strict=True)})


def _parse(code):
    """Returns the statements of intermediate code, with those of each region inside their owner."""
    top = []
    owners = [_Statement("", [top])]
    for line in code.splitlines():
        line = re.sub(r" loc\((?:[^()]|\([^()]*\))*\)", "", line).strip()
        if line.startswith("}") and line.endswith("{"):
            owners[-1].regions.append([])
        elif line.startswith("}"):
            owners.pop()
        elif line and not line.startswith("#"):
            statement = _Statement(line, [[]] if line.endswith("{") else [])
            owners[-1].regions[-1].append(statement)
            if statement.regions:
                owners.append(statement)
    return top


def _run(steps, values):
    return [dot for step in steps for dot in step(values) or ()]


def _steps(statements):
    """Returns a function for each statement that matters. It updates the values, and returns any dots."""
    return [step for step in map(_step, statements) if step]


def _step(statement):
    text = statement.text
    names = re.findall(_NAME, text)
    if statement.regions:
        return _region_step(statement)
    if "tt.dot " in text:
        left, right = map(shape_of, re.findall(r"tensor<([^>]*)>", text)[:2])
        return lambda values: [Dot(math.prod(left) * right[-1], left[-1], values.get(names[3]) is _ZEROS)]
    if text.startswith("scf.yield"):
        return lambda values: values.update({_YIELDED: [values.get(name) for name in names]})
    if "arith.constant dense<0.0" in text:
        return lambda values: values.update({names[0]: _ZEROS})
    if "arith.select" in text:
        return _select_step(*names)
    if "tensor<" in text:
        return None
    if found := re.search(r"arith\.constant (-?\d+) : i", text):
        return lambda values: values.update({names[0]: int(found[1])})
    if found := re.search(r"tt\.(get_\w+ [xyz])", text):
        return lambda values: values.update({names[0]: values[found[1]]})
    if (found := re.search(r"arith\.(cmpi \w+|\w+)", text)) and found[1] in _OPERATIONS:
        return _arithmetic_step(_OPERATIONS[found[1]], *names)
    return None


def _arithmetic_step(operation, result, *operands):
    def step(values):
        known = [values.get(name) for name in operands]
        values[result] = None if None in known else operation(*known)

    return step


def _select_step(result, condition, if_true, if_false):
    def step(values):
        chosen = values.get(condition)
        values[result] = None if chosen is None else values.get(if_true if chosen else if_false)

    return step


def _region_step(statement):
    text = statement.text
    regions = [_steps(region) for region in statement.regions]
    if "scf.for " in text and _has_dot(statement):
        return _loop_step(text, regions[0])
    if "scf.if " in text:
        return _branch_step(text, regions[0], regions[1] if len(regions) > 1 else [])
    if text.startswith(("module", "tt.func")):
        return lambda values: _run(regions[0], values)
    assert not _has_dot(statement), f"the dots cannot be followed in {text}"
    return None


def _has_dot(statement):
    return "tt.dot " in statement.text or any(_has_dot(each) for region in statement.regions for each in region)


def _loop_step(text, body):
    index, *limits = re.search(rf"scf\.for ({_NAME}) = ({_NAME}) to ({_NAME}) step ({_NAME})", text).groups()
    carried = dict(re.findall(rf"({_NAME}) = ({_NAME})", text.partition("iter_args")[2]))
    results = _results(text)

    def step(values):
        bounds = [values.get(name) for name in limits]
        assert None not in bounds, f"the arguments and the grid do not give the bounds of {text}"
        dots = []
        state = [values.get(first) for first in carried.values()]
        for at in range(*bounds):
            inner = values | dict(zip(carried, state, strict=True)) | {index: at, _YIELDED: []}
            dots += _run(body, inner)
            state = inner[_YIELDED]
        values.update(zip(results, state, strict=True))
        return dots

    return step


def _branch_step(text, if_true, if_false):
    condition = re.search(rf"scf\.if ({_NAME})", text)[1]
    results = _results(text)

    def step(values):
        if values.get(condition) is None:
            return max(_run(if_true, dict(values)), _run(if_false, dict(values)), key=len)
        inner = values | {_YIELDED: []}
        dots = _run(if_true if values[condition] else if_false, inner)
        values.update(zip(results, inner[_YIELDED], strict=True))
        return dots

    return step


def _results(text):
    """Returns the names of a statement's results. Those of `%x:2` are `%x#0` and `%x#1`."""
    names = []
    for name, count in re.findall(rf"({_NAME})(?::(\d+))?", text.partition("scf.")[0]):
        names += [f"{name}#{index}" for index in range(int(count))] if count else [name]
    return names


def _repeats(code):
    """Returns how many warps compute the same part of a dot, as they do where a tile is too small for them all."""
    repeats = [1]
    for result, layout in re.findall(r"(?:tt\.dot|warp_group_dot) .*-> tensor<([^,]*), (#\w+)>", code):
        found = re.search(rf"^{layout} = .*warpsPerCTA = \[(.*?)\].*instrShape = \[(.*?)\]", code, re.MULTILINE)
        if found:
            warps, instruction = (list(map(int, each.split(","))) for each in found.groups())
            sizes = zip(warps, instruction, shape_of(result), strict=False)
            repeats.append(math.prod(max(1, count * each // size) for count, each, size in sizes))
    return max(repeats)
