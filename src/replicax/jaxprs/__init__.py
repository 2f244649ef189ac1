"""One toolkit for the passes that read and rewrite jaxprs."""

# ruff: noqa: F401
from replicax.jaxprs.dataflow import Dataflow
from replicax.jaxprs.equations import (
    ELEMENTWISE,
    Rule,
    all_equations,
    bind,
    constants,
    evaluate,
    interpret,
    is_collective,
    named_axes,
    nested_jaxprs,
    shape_of,
    type_of,
    with_nested,
)
from replicax.jaxprs.higher_order import (
    Opened,
    called_jaxpr,
    is_plain_call,
    is_recomputation,
    open_equation,
    rebuild,
    recomputed_operands,
)
