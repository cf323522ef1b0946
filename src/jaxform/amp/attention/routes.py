"""Choosing the kernels for a `Call`, on the platform that it is lowered for."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from jaxform._common.meshes import device_count
from jaxform._fuse.terms.named_axes import size

from ..policy import HALVES
from . import checking, masked
from .cudnn import Cudnn
from .kernel import Kernel, Takes
from .operands import Operands
from .splash import Splash


def kernel_for(platform: str) -> type[Kernel] | None:
    return {"cuda": Cudnn, "tpu": Splash}.get(platform)


class Route(NamedTuple):
    """The kernels that one attention may use. With none, it runs in tiles.

    Attributes:
        native: Those that need no mask array. With a mask, the first that fits it is used.
        masked: The one that takes any mask or bias.
        side: The length of its blocks, or None if it is called once.
        objections: Why others were passed over.
    """

    native: tuple[Kernel, ...] = ()
    masked: Kernel | None = None
    side: int | None = None
    objections: tuple[str, ...] = ()

    @property
    def has_kernel(self) -> bool:
        return bool(self.native or self.masked)


def choose(
    platform: str, operands: Operands, args: Sequence[Array], *, is_learned: bool = False
) -> Route:
    """`args` may be types. `is_learned` says that the bias needs its gradient."""
    vendor, call, masks = kernel_for(platform), operands.call, operands.call.masks
    if vendor is None or args[0].dtype not in HALVES:
        return Route(objections=("it needs half operands",) if vendor else ())
    if not all(isinstance(n, int) for x in args for n in x.shape):
        return Route(objections=("a length is symbolic",))
    heads = size(call.features), size(call.channels), bool(call.roles.groups)
    kind = functools.partial(vendor, args[0].dtype, *heads, call.scale, call.modifier)
    objections: list[str] = []

    def usable(kernel: Kernel) -> Kernel | None:
        objection = kernel.objection() or checking.fault(kernel, platform)
        objections.extend([objection] if objection else [])
        return None if objection else kernel

    native: list[Kernel | None] = []
    if not masks.arrays:
        column = operands.grid[1]
        is_padded = operands.lengths[column] > column.size and not masks.causal
        ways = [Takes.LENGTHS if is_padded else Takes.NOTHING]
        if masks.needed and vendor.skips_padding and not is_padded:
            ways.insert(0, Takes.LENGTHS)
        for takes in ways:
            if kernel := usable(kind(masks.causal, masks.window, takes)):
                return Route((kernel,))
    documents = vendor.most_documents(math.prod(args[0].shape) // device_count(args))
    for causal, window, is_packed in () if is_learned else masks.candidates:
        packed = is_packed and usable(kind(causal, window, Takes.DOCUMENTS, documents))
        native.append(packed or usable(kind(causal, window, Takes.LENGTHS)))
    general = kind(False, None, Takes.LEARNED_BIAS if is_learned else Takes.BIAS)
    flagged = dataclasses.replace(general, causal=masks.causal)
    has_flag = not flagged.objection()
    side = masked.side(operands, args, has_causal_flag=has_flag, is_learned=is_learned)
    fallback = usable(flagged if has_flag and side is None else general)
    return Route(tuple(filter(None, native)), fallback, side, tuple(dict.fromkeys(objections)))


def describe(platform: str, operands: Operands, args: Sequence[Array]) -> str:
    """The route in a few words, for `explain`."""
    vendor, route, call = kernel_for(platform), choose(platform, operands, args), operands.call
    if vendor is None:
        return f"in tiles: no attention kernel is used on {platform}"
    if not route.has_kernel:
        return f"not in {vendor.name}: {'; '.join(route.objections)}"
    masks, blocks = call.masks, f" on blocks of {route.side}" if route.side else ""
    has_lengths = any(kernel.takes is Takes.LENGTHS for kernel in route.native)
    features = {
        "causal": masks.causal,
        f"a window of {masks.window}": masks.window,
        "a function of the scores": call.modifier,
        "sinks": call.needs_lse,
        "grouped keys": call.roles.groups,
        "the lengths of the live rows": masks.needed and not masks.arrays and has_lengths,
    }
    ways = dict.fromkeys(_way(x, masks.causal, masks.window) for x in route.native if masks.arrays)
    array = f"{'a bias' if masks.bias else 'a mask array'}{blocks}" if route.masked else "tiles"
    if ways or route.masked:
        features[f"{' or '.join(ways)} if the mask allows, or else {array}" if ways else array] = (
            True
        )
    text = ", ".join(name for name, is_so in features.items() if is_so) or "no mask"
    return f"in {vendor.name}: {text}" + "".join(f" ({why})" for why in route.objections)


def _way(kernel: Kernel, causal: bool, window: int | None) -> str:
    """What a kernel takes, beside the band that the mask is known to have."""
    takes = f"up to {kernel.documents} packed documents" if kernel.documents else kernel.takes.value
    band = ["the causal flag"] * (kernel.causal > causal) + [f"a window of {kernel.window}"] * (
        kernel.window != window
    )
    return " and ".join([*band, takes])
