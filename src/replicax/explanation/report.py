"""What `rx.explain` returns."""

import dataclasses
import itertools

from replicax.core import html
from replicax.core.html import format_bytes


@dataclasses.dataclass(frozen=True)
class Collective:
    """One collective of the step, as one device sees it."""

    kind: str  # Such as "all-reduce".
    type: str  # Of the larger of its input and its result, such as "float32[8,4]".
    bytes: int  # Of that array. If the compiler has merged others in, as in "int32[4] +2", of all.
    count: int  # Calls in one step. A `while_loop` counts as one pass, and each branch of a `cond`.
    replicas: int  # The devices in each group that exchanges data.
    source: str  # Empty where the compiler has kept no line.
    axes: tuple[str, ...] = ()  # Those of the mesh along which a group lies.


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """A compiled step's needs. All sizes are bytes on one device."""

    step: str
    device_kind: str
    num_devices: int
    num_hosts: int
    num_replicas: int
    variable_bytes: int  # The Variables that the step uses, optimizer state included.
    input_bytes: int
    output_bytes: int
    temporary_bytes: int | None  # None if the compiler ran out of device memory.
    capacity_bytes: int | None  # None where it is not known, as on a CPU.
    collectives: tuple[Collective, ...]
    notes: tuple[str, ...] = ()
    # Of one device's matrix products and convolutions. None if the compiler ran out of memory.
    flops: int | None = None
    mesh_shape: dict[str, int] = dataclasses.field(default_factory=dict, hash=False)

    @property
    def total_bytes(self) -> int:
        """The memory that the step needs on each device."""
        held = self.variable_bytes + self.input_bytes + self.output_bytes
        return held + (self.temporary_bytes or 0)

    @property
    def fits(self) -> bool | None:
        """Whether the step fits each device; None if the capacity is not known."""
        if self.temporary_bytes is None:
            return False
        return None if self.capacity_bytes is None else self.total_bytes <= self.capacity_bytes

    @property
    def collective_bytes(self) -> int:
        """The sum over all calls of all collectives."""
        return sum(collective.bytes * collective.count for collective in self.collectives)

    @property
    def heading(self) -> str:
        """The step and its devices, in one line."""
        axes = ", ".join(f"{name}={size}" for name, size in self.mesh_shape.items())
        return (
            f"{self.step} on {self.num_devices} x {self.device_kind}: {self.num_replicas} "
            f"replica(s) on {self.num_hosts} host(s)"
        ) + f", mesh {axes}" * (len(self.mesh_shape) > 1)

    @property
    def verdict(self) -> str:
        """The memory needed and whether it fits, in one line."""
        need = format_bytes(self.total_bytes)
        if self.temporary_bytes is None:
            need = f"more than {need}"
        if self.fits is None:
            return f"{need} per device"
        room = f" in {format_bytes(self.capacity_bytes)}" if self.capacity_bytes else ""
        return f"{need} per device, which {'fits' if self.fits else 'does not fit'}{room}"

    @property
    def memory(self) -> dict[str, int]:
        """The parts of `total_bytes`, by name."""
        parts = {
            "variables": self.variable_bytes,
            "inputs": self.input_bytes,
            "outputs": self.output_bytes,
            "temporaries": self.temporary_bytes,
        }
        return {name: size for name, size in parts.items() if size is not None}

    def _totals(self) -> list[str]:
        traffic = f"Collectives: {format_bytes(self.collective_bytes)} per device and step"
        if self.flops is None:
            return [traffic]
        return [f"Arithmetic: {self.flops:.3g} FLOPs per device and step", traffic]

    def __str__(self) -> str:
        lines = [self.heading, f"Memory: {self.verdict}"]
        lines += [f"  {name:<12}{format_bytes(size):>9}" for name, size in self.memory.items()]
        lines += self._totals()
        width = max((len(c.type) for c in self.collectives), default=0)
        axes_width = max((len(",".join(c.axes)) for c in self.collectives), default=0)
        lines += [
            f"  {c.count:>4} x {c.kind:<15}{c.type:<{width}} {format_bytes(c.bytes):>9}  "
            f"{','.join(c.axes):<{axes_width}}  {c.source}".rstrip()
            for c in self.collectives
        ]
        return "\n".join([*lines, *self.notes])

    def __repr__(self) -> str:
        calls = sum(collective.count for collective in self.collectives)
        return f"Report({self.heading}; {self.verdict}; {calls} collective(s))"

    def _repr_html_(self) -> str:
        whole = max(self.total_bytes, self.capacity_bytes or 0)
        ends = itertools.accumulate(self.memory.values())
        memory = [
            (name, html.bar(end - size, end, whole, width=240), format_bytes(size))
            for (name, size), end in zip(self.memory.items(), ends)
        ]
        parts = [html.note(self.verdict), html.table(("memory", "", ""), memory)]
        largest = sorted(self.collectives, key=lambda c: -c.bytes * c.count)[: html.MOST_ROWS]
        if largest:
            columns = ("collective", "calls", "type", "size", "along", "from")
            rows = [
                (
                    c.kind,
                    c.count,
                    html.code(c.type),
                    format_bytes(c.bytes),
                    ", ".join(c.axes),
                    html.code(c.source),
                )
                for c in largest
            ]
            parts.append(html.table(columns, rows, len(self.collectives)))
        notes = map(html.note, (*self._totals(), *self.notes))
        return html.card("Report", self.heading, *parts, *notes)
