"""Reads a compiled kernel's machine code, with the `cuobjdump` that Triton ships."""

import re
import subprocess
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from triton import knobs

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([\w.]+)\s*([^;]*);", re.MULTILINE)
_WARP_MMA = re.compile(r"[HIQ]MMA\.(16)(8)(\d+)")
_GROUP_MMA = re.compile(r"[HIQ]GMMA\.(\d+)x(\d+)x(\d+)")
_WARPS_IN_GROUP = 4


class Instruction(NamedTuple):
    address: int
    opcode: str  # with its modifiers, such as HMMA.16816.F32
    operands: str

    @property
    def name(self):
        return self.opcode.partition(".")[0]

    @property
    def products(self):
        """The multiplications that it does for one warp on the tensor cores, or 0."""
        shape = _WARP_MMA.match(self.opcode) or _GROUP_MMA.match(self.opcode)
        if shape is None or self.operands.startswith("RZ"):  # one without a result is a fence
            return 0
        m, n, k = map(int, shape.groups())
        return m * n * k // (_WARPS_IN_GROUP if "GMMA" in self.opcode else 1)


@dataclass(frozen=True)
class MachineCode:
    """A kernel as a GPU runs it."""

    instructions: list[Instruction]
    registers: int  # for each thread
    spilled_bytes: int  # for each thread

    @property
    def loops(self):
        """The instructions from each backward branch's target to that branch."""
        loops = []
        for last in self.instructions:
            target = re.search(r"0x([0-9a-f]+)\s*$", last.operands)
            if last.name == "BRA" and target and (first := int(target[1], 16)) < last.address:
                loops.append([each for each in self.instructions if first <= each.address <= last.address])
        return loops

    @property
    def main_loop(self):
        """The longest loop that holds an MMA. Where the compiler has unrolled it, that is the whole kernel."""
        loops = [loop for loop in self.loops if any(each.products for each in loop)]
        return max(loops, key=len, default=self.instructions)

    @property
    def mma_kinds(self):
        return {each.opcode for each in self.instructions if each.products}


def read_machine_code(compiled):
    path = next(path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
    command = [knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", path]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = [Instruction(int(address, 16), *rest) for address, *rest in _INSTRUCTION.findall(text)]
    while found[-1].name == "NOP":  # which pad the kernel's end
        found.pop()
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", text).groups()
    return MachineCode(found, registers=int(registers), spilled_bytes=int(stack))


def histogram(instructions):
    return Counter(each.name for each in instructions)
