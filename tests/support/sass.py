"""Finds uniform registers that a compiled kernel may read before it has written them.

ptxas 12.8 has been seen to move the copy of a tensor core's operand address behind its use. On a card, that
kernel gives wrong results or faults.
"""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import triton


def _registers(operation, operands):
    """Those written, and those read. A descriptor is two registers, and `gdesc` is one for each operand."""
    written, read = set(), set()
    if (target := re.fullmatch(r"UR(\d+)", operands[0])) and not operation.startswith(("BRA", "WARPSYNC")):
        first, operands = int(target[1]), operands[1:]
        written = {first, first + bool(re.search(r"\.64|WIDE|CS2UR", operation))}
    for kind, number in re.findall(r"(g?desc\[)?UR(\d+)", " ".join(operands)):
        if kind == "gdesc[":
            offsets = range(2 if re.fullmatch(r"R\d+", operands[1]) else 0, 4)
        else:
            offsets = range(2 if kind or operation == "UIADD3.64" else 1)
        read |= {int(number) + offset for offset in offsets}
    return written, read


def unset_in(instructions):
    """Of a listing, which has each instruction's text by its address. Instructions take 16 bytes."""
    known, waiting, reads = {0: set()}, [0], {}
    while waiting:
        address = waiting.pop()
        guard, operation, rest = re.fullmatch(r"(@\S+ +)?(\S+) *(.*?) *", instructions[address]).groups()
        operands = rest.split(", ")
        written, reads[address] = _registers(operation, operands)
        ends = operation in ("EXIT", "BRA") and not guard and len(operands) == 1
        targets = [address + 16] * (not ends)
        if operation.startswith("BRA"):
            targets.append(int(operands[-1], 16))
        for target in targets:
            after = known[address] | written
            if known.get(target) != (common := after & known.get(target, after)):
                known[target] = common
                waiting.append(target)
    return [instructions[address] for address in sorted(reads) if reads[address] - known[address]]


def unset_reads(kernel):
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        environment = os.environ | {"NVDISASM_PATH": str(tool.parent)}
        listing = subprocess.check_output([tool, "-sass", path], text=True, env=environment)
    return unset_in({int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)})
