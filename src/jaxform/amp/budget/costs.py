"""What a value costs to keep, and what an operation costs to run again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from jax.extend.core import Literal, Var

from jaxform import Body, Op
from jaxform._analysis import families
from jaxform._analysis.matmuls import is_matmul, matmul_flops, size
from jaxform._analysis.trips import counted

from ..analysis import summary
from ..fusion import fused_ops
from ..residuals import storage

# The matmul FLOPs that an accelerator does in the time of one element of other work.
_PER_ELEMENT = 100
_PER_RANDOM_NUMBER = 2000


def nbytes(var: Var) -> int:
    dtype = getattr(var.aval, "dtype", None)  # A token has none.
    return size(var.aval) * getattr(dtype, "itemsize", 0)


def variables(atoms: Iterable[Var | Literal]) -> list[Var]:
    return [v for v in atoms if isinstance(v, Var)]


def work(op: Op) -> int:
    """The time that it takes, in matmul FLOPs. It is at least 1."""
    if is_matmul(op):
        return max(matmul_flops(op), 1)
    if flops := fused_ops.attention_flops(op):
        return 2 * flops  # A vendor's kernel keeps half the bytes that tiles do, so less is saved.
    if bodies := [body for body in op.bodies if body.role != "combiner"]:
        return max(sum(counted(op, body) * total_work(body) for body in bodies), 1)
    name = op.primitive.name
    if name in families.DRAWS:
        rate = _PER_RANDOM_NUMBER
    elif name in families.MOVES:
        rate = 0
    else:
        rate = _PER_ELEMENT
    elements = max(map(size, (*op.in_types, *op.out_types)), default=0)
    return max(rate * elements, 1)


def total_work(body: Body) -> int:
    return sum(map(work, body.ops))


def with_nested(op: Op) -> Iterator[Op]:
    """The operation, and all those within it."""
    yield op
    for body in summary.code_of(op):
        for inner in body.ops:
            yield from with_nested(inner)


def is_repeatable(op: Op) -> bool:
    """Whether running it twice is harmless, and overrules no checkpoint policy of the user's."""
    for each in with_nested(op):
        # `rng_uniform` takes no key, so it would draw other numbers the second time.
        if each.has_side_effects or each.primitive.name == "rng_uniform":
            return False
        if each.kind == "checkpoint" and each.params["policy"] not in storage.POLICIES:
            return False
    return all(hasattr(type_, "dtype") for type_ in (*op.in_types, *op.out_types))
