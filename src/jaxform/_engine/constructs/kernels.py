"""`pallas_call`: a kernel over Refs, and the index maps that choose its blocks."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ..model.box import Operand
from ..model.construct import Builtin
from ..model.program import Body, Op


class PallasCall(Builtin):
    kind = "kernel"
    params = ("jaxpr", "grid_mapping")
    optional = ("interpret", "compiler_params", "mesh")

    def bodies(self, op: Op) -> Sequence[Body]:
        grid = op.params["grid_mapping"]
        maps = [mapping.index_map_jaxpr for mapping in grid.block_mappings]
        return [
            Body(op, op.params["jaxpr"], "kernel", context=grid.trace_env),
            *(Body(op, jaxpr, "index_map", context=grid.trace_env) for jaxpr in maps),
        ]

    def apply(self, op: Op, *args: Any) -> Sequence[Operand]:
        grid = op.params["grid_mapping"]
        kernel, *maps = (body.rewrite() for body in op.bodies)
        mappings = tuple(
            dataclasses.replace(mapping, index_map_jaxpr=jaxpr)
            for mapping, jaxpr in zip(grid.block_mappings, maps, strict=True)
        )
        grid = dataclasses.replace(grid, block_mappings=mappings)
        return op.bind(*op.unbox(*args), jaxpr=kernel, grid_mapping=grid)
