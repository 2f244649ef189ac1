"""One toolkit for the passes that read and rewrite jaxprs."""

# ruff: noqa: F401
from replicax.jaxprs.custom_rules import (
    guard_inlined,
    holds_custom_call,
    is_custom_call,
    refuse_outer_derivative,
)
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
    zeros_for,
)
from replicax.jaxprs.higher_order import (
    Opened,
    called_jaxpr,
    is_plain_call,
    is_recomputation,
    open_equation,
    rebuild,
    recomputed_operands,
    repeats_forward_pass,
)
from replicax.jaxprs.splicing import Splice, producers, spliced
