"""Reads from Triton's intermediate code how each sum of floats is spread over registers, lanes and warps.

Those are added in that order, so two sums that are spread alike have the same tree.
"""

import json
import re

from tests.cuda.budget.dots import shape_of

_REDUCE = re.compile(r'"tt\.reduce"\((%[^,)]+).*?axis = (\d+)(.*?)\}\) : \(tensor<(.*?)>(?:, tensor|\) ->)', re.DOTALL)
_FLATTENED = re.compile(r"(%\S+) = tt\.reshape \S+ allow_reorder.*? : tensor<(.*?)> -> ")


def reduction_trees(code):
    """Returns a text for each sum in TTGIR, with a letter for each bit of the index that it runs over, lowest first.

    That is r where the bit chooses a register, l a lane, and w a warp. Maxima and integers are exact in any order.
    """
    layouts = dict(re.findall(r"^(#\w+) = (#ttg\..*)$", code, re.MULTILINE))
    trees = []
    for found in _REDUCE.finditer(code):
        operand, axis, body, tensor = found.groups()
        if "arith.addf" not in body:
            continue
        # A sum of a whole tensor first flattens it, which leaves each element in the thread that has it.
        whole = dict(_FLATTENED.findall(code, 0, found.start())).get(operand)
        axes = range(len(shape_of(whole))) if whole else [int(axis)]
        trees.append(" ".join(_tree(whole or tensor, each, layouts) for each in axes))
    return trees


def _tree(tensor, axis, layouts):
    bits = shape_of(tensor)[axis].bit_length() - 1
    owners = _owners(tensor.partition(", ")[2], axis, layouts)
    return owners[:bits].ljust(bits, "r")  # a layout repeats in further registers


def _owners(layout, axis, layouts):
    layout = layouts.get(layout, layout)
    if sliced := re.fullmatch(r"#ttg\.slice<\{dim = (\d+), parent = (.*)\}>", layout):
        return _owners(sliced[2], axis + 1 if axis >= int(sliced[1]) else axis, layouts)
    fields = {name: json.loads(value) for name, value in re.findall(r"(\w+) = (\[[\d\[\], ]*\])", layout)}
    if layout.startswith("#ttg.linear"):
        found = [(basis[axis], name[0]) for name in ("register", "lane", "warp") for basis in fields[name]]
        return "".join(letter for step, letter in sorted(found) if step)
    assert layout.startswith(("#ttg.blocked", "#ttg.nvidia_mma")), f"a sum has the unknown layout {layout}"
    warps = _letters("w", fields["warpsPerCTA"][axis])
    if layout.startswith("#ttg.blocked"):
        return _letters("r", fields["sizePerThread"][axis]) + _letters("l", fields["threadsPerWarp"][axis]) + warps
    if axis == len(fields["warpsPerCTA"]) - 1:  # an MMA's columns, of which wgmma has more than 8
        return "rll" + _letters("r", fields["instrShape"][axis] // 8) + warps
    return "lllr" + warps


def _letters(letter, count):
    return letter * (count.bit_length() - 1)
