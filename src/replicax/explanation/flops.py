"""Counts the arithmetic of a compiled program's matrix products and convolutions.

XLA's own estimate counts a loop's body once, so it misses all but one of the scanned layers.
"""

import math
import re

import numpy as np

from replicax.explanation.hlo import HloModule, Instruction

# Kernels that hold products whose sizes the text does not show.
_OPAQUE = re.compile(r"cudnn|triton|mosaic|tpu_custom_call|ragged", re.IGNORECASE)


def count_flops(module: HloModule) -> tuple[int, list[str]]:
    """The multiplications and additions on one device, and the kernels that are left out."""
    total, left_out = 0, set()
    for instruction, count, _ in module.executions():
        target = instruction.find(r'custom_call_target="([^"]*)"') or ""
        if instruction.opcode == "dot" or target.startswith("__cublas"):
            total += count * _product_flops(instruction)
        elif instruction.opcode == "convolution":
            total += count * _convolution_flops(instruction)
        elif _OPAQUE.search(target or instruction.opcode):
            left_out.add(target or instruction.opcode)
    return total, sorted(left_out)


def _product_flops(product: Instruction) -> int:
    left = product.operands[0].types[0].shape
    summed = product.numbers(r'lhs_contracting_dim\w*(?:=\{|":\[)([^}\]]*)')
    return 2 * math.prod(product.types[0].shape) * math.prod(left[axis] for axis in summed)


def _convolution_flops(convolution: Instruction) -> int:
    """TPUs write every product as a convolution, most of whose window lies on padding."""
    labels = re.split(r"_|->", convolution.find(r"dim_labels=([\w>-]+)") or "")
    shapes = [each.types[0].shape for each in (*convolution.operands, convolution)]
    given, kernel, result = (dict(zip(*pair)) for pair in zip(labels, shapes))

    def window(name: str, axis: int, default: int) -> int:
        entries = convolution.find(rf"window=\{{[^}}]*?\b{name}=([^ }}]+)")
        return int(entries.split("x")[axis].split("_")[0]) if entries else default

    flops = 2 * result["b"] * result["f"] * kernel["i"]
    for axis in range(len(result) - 2):
        spacing = window("lhs_dilate", axis, 1)
        starts = np.arange(result[str(axis)]) * window("stride", axis, 1) - window("pad", axis, 0)
        taps = np.arange(kernel[str(axis)]) * window("rhs_dilate", axis, 1)
        end = (given[str(axis)] - 1) * spacing
        places = (starts + tap for tap in taps)
        flops *= sum(int(np.sum((at >= 0) & (at <= end) & (at % spacing == 0))) for at in places)
    return flops
