"""Choosing the kernels for a `Call`, on the platform that it is lowered for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from jaxform._common.meshes import device_count
from jaxform._fuse.terms.named_axes import size

from ..policy import HALVES
from . import checking, masked
from .call import Masks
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
    if vendor is None:
        return Route()
    if args[0].dtype not in HALVES:
        return Route(objections=("it needs half operands",))
    if not all(isinstance(n, int) for x in args for n in x.shape):
        return Route(objections=("a length is symbolic",))
    objections: list[str] = []

    def make(causal: bool, window: int | None, takes: Takes, documents: int = 0) -> Kernel:
        return vendor(
            dtype=args[0].dtype,
            features=size(call.features),
            channels=size(call.channels),
            is_grouped=bool(call.roles.groups),
            scale=call.scale,
            modifier=call.modifier,
            causal=causal,
            window=window,
            takes=takes,
            documents=documents,
        )

    def first_usable(*kernels: Kernel) -> Kernel | None:
        """It notes the objection to each one that it passes over."""
        for kernel in kernels:
            objection = kernel.objection() or checking.fault(kernel, platform)
            if not objection:
                return kernel
            objections.append(objection)
        return None

    if not masks.arrays:
        choices = [make(masks.causal, masks.window, x) for x in _for_band_alone(vendor, operands)]
        if kernel := first_usable(*choices):
            return Route(native=(kernel,))

    native = []
    documents = vendor.most_documents(math.prod(args[0].shape) // device_count(args))
    candidates = () if is_learned else masks.candidates  # Only an array can get a gradient.
    for causal, window, is_packed in candidates:
        choices = [make(causal, window, Takes.LENGTHS)]
        if is_packed:
            choices.insert(0, make(causal, window, Takes.DOCUMENTS, documents))
        if kernel := first_usable(*choices):
            native.append(kernel)

    takes = Takes.LEARNED_BIAS if is_learned else Takes.BIAS
    flagged = make(masks.causal, None, takes)
    has_flag = not flagged.objection()
    side = masked.side(operands, args, has_causal_flag=has_flag, is_learned=is_learned)
    # The causal flag counts positions from the start of a call, so it is wrong for a block.
    fallback = first_usable(flagged if has_flag and side is None else make(False, None, takes))
    return Route(tuple(native), fallback, side, tuple(dict.fromkeys(objections)))


def _for_band_alone(vendor: type[Kernel], operands: Operands) -> list[Takes]:
    """What a kernel may take if there is no mask array, with the best choice first."""
    masks = operands.call.masks
    _, keys = operands.grid
    # A causal band hides the keys' padding by itself.
    if operands.lengths[keys] > keys.size and not masks.causal:
        return [Takes.LENGTHS]
    if masks.needed and vendor.skips_padding:
        return [Takes.LENGTHS, Takes.NOTHING]
    return [Takes.NOTHING]


def describe(platform: str, operands: Operands, args: Sequence[Array]) -> str:
    """The route in a few words, for `explain`."""
    vendor, route, call = kernel_for(platform), choose(platform, operands, args), operands.call
    if vendor is None:
        return f"in tiles: no attention kernel is used on {platform}"
    if not route.has_kernel:
        return f"not in {vendor.name}: {'; '.join(route.objections)}"
    masks = call.masks
    has_lengths = any(kernel.takes is Takes.LENGTHS for kernel in route.native)
    has_feature = {
        "causal": masks.causal,
        f"a window of {masks.window}": masks.window,
        "a function of the scores": call.modifier,
        "sinks": call.needs_lse,
        "grouped keys": call.roles.groups,
        "the lengths of the live rows": masks.needed and not masks.arrays and has_lengths,
    }
    features = [name for name, is_so in has_feature.items() if is_so]
    if masks.arrays and route.native:
        ways = " or ".join(dict.fromkeys(_describe_native(x, masks) for x in route.native))
        features.append(f"{ways} if the mask allows, or else {_describe_fallback(route, masks)}")
    elif route.masked:
        features.append(_describe_fallback(route, masks))
    text = ", ".join(features) or "no mask"
    return f"in {vendor.name}: {text}" + "".join(f" ({why})" for why in route.objections)


def _describe_native(kernel: Kernel, masks: Masks) -> str:
    """What a kernel takes, beside the band that the mask is known to have."""
    parts = []
    if kernel.causal and not masks.causal:
        parts.append("the causal flag")
    if kernel.window != masks.window:
        parts.append(f"a window of {kernel.window}")
    if kernel.documents:
        parts.append(f"up to {kernel.documents} packed documents")
    else:
        parts.append(kernel.takes.value)
    return " and ".join(parts)


def _describe_fallback(route: Route, masks: Masks) -> str:
    if not route.masked:
        return "tiles"
    array = "a bias" if masks.bias else "a mask array"
    return f"{array} on blocks of {route.side}" if route.side else array
