"""The two ways to run a call under a transform: trace it first, or intercept it as it runs."""

import jax

from jaxform._compat import jaxprs, values

from ..model import errors
from ..model.box import Box, Operand, type_of
from ..model.errors import UnsupportedError
from ..model.frame import Frame
from ..model.program import Body
from ..run import reach
from ..run.eager import intercept
from ..run.staged import stage
from .boundary import UserCall

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def stage_call(frame: Frame, call: UserCall) -> Body:
    info = jaxprs.describe_function(call.name, call.paths())
    try:
        return stage(frame, call, [*map(type_of, call.inputs)], info, "function")
    except _NEEDS_VALUES as error:
        errors.locate(
            error,
            lambda: (
                "A staged transform traces its function, as jax.jit does. Branch with "
                "jax.lax.cond, or use Transform.eager, under which Python sees real values."
            ),
        )
        raise


def staged(frame: Frame, call: UserCall) -> list[Operand]:
    body = stage_call(frame, call)
    if frame.transform._rules.by_name:
        frame.matched.update(reach.matched_names(body.ops))
    return frame.interpreter.evaluate(body, call.inputs)


def eager(frame: Frame, call: UserCall) -> list[Operand]:
    if frame.transform._rules.evaluates:
        raise UnsupportedError(
            f"{type(frame.transform).__name__} overrides evaluate, so it needs the whole program, "
            "which the eager front end never has. Apply it staged: transform(fn)."
        )
    inputs = [x if isinstance(x, Box) else values.as_array(x) for x in call.inputs]
    return intercept(frame, call, inputs)
