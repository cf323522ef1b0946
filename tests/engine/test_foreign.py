"""Other people's primitives, and those of a JAX that has changed."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun

import jaxform as jf
from tests.helpers import Count, Halves, Swap, SwapBoxed, assert_close, primitives

X = jnp.array([0.3, -0.7])


@dataclasses.dataclass(frozen=True)
class Field:
    jaxpr: object


class Hidden:
    def __init__(self, jaxpr):
        self.jaxpr = jaxpr


def make_call(name, unpack=lambda code: code):
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(lambda *args, code: jaxpr_as_fun(unpack(code))(*args))
    primitive.def_abstract_eval(lambda *args, code: unpack(code).out_avals)
    return primitive


def calling(primitive, fn, pack=lambda code: code):
    return lambda x: primitive.bind(x, code=pack(jax.make_jaxpr(fn)(x)))[0]


@pytest.mark.parametrize("swap", [Swap(), Swap().eager, SwapBoxed()])
def test_jaxprs_in_tuples_are_rewritten_in_place(swap):
    fn = calling(make_call("theirs", lambda code: code[1][0]), jnp.sin, lambda j: (1, (j,)))
    assert_close(swap(fn)(X), jnp.cos(X))


def test_jaxprs_in_dataclasses_are_rewritten_in_a_copy():
    primitive, code = (
        make_call("theirs", lambda code: code.jaxpr),
        Field(jax.make_jaxpr(jnp.sin)(X)),
    )
    fn = lambda x: primitive.bind(x, code=code)[0]
    assert_close(Swap()(fn)(X), jnp.cos(X))
    assert_close(fn(X), jnp.sin(X))


def test_a_body_whose_type_would_change_is_refused():
    with pytest.raises(jf.UnsupportedError, match=r"theirs\(f32\[2\]\)"):
        Count().with_state(calling(make_call("theirs"), jnp.sin))(0, X)


def test_code_inside_an_object_is_refused_only_if_a_rule_applies():
    primitive = make_call("theirs", lambda code: code.jaxpr)
    assert_close(Swap()(calling(primitive, jnp.exp, Hidden))(X), jnp.exp(X))
    with pytest.raises(jf.UnsupportedError, match="register_construct"):
        Swap()(calling(primitive, jnp.sin, Hidden))(X)


def test_a_construct_changed_beyond_recognition_is_refused_only_if_a_rule_applies():
    primitive = make_call("scan")
    assert_close(Swap()(calling(primitive, jnp.exp))(X), jnp.exp(X))
    with pytest.raises(jf.UnsupportedError, match="does not recognise"):
        Swap()(calling(primitive, jnp.sin))(X)


def test_callbacks_and_exported_programs_are_first_order():
    exported = jax.export.export(jax.jit(jnp.sin))(X)
    assert_close(Swap()(exported.call)(X), jnp.sin(X))
    assert "call_exported" in primitives(exported.call, X)


class Call(jf.Construct):
    def bodies(self, op):
        wiring = {"operands": range(len(op.inputs)), "results": range(len(op.outputs))}
        return [jf.Body(op, op.params["code"], **wiring)]

    def apply(self, op, *args):
        traced = op.bodies[0].trace(*args)
        return traced.results(op.bind(*traced.operands, code=traced.jaxpr))


@pytest.mark.parametrize("eager", [False, True])
def test_a_registered_construct_carries_state_and_boxes(eager):
    class Keep(SwapBoxed):
        def unbox_result(self, box):
            return box

    primitive = make_call("registered")
    jf.register_construct(primitive, Call())
    fn = calling(primitive, lambda x: lax.sin(lax.sin(x)))
    assert Count().with_state(fn, eager=eager)(0, X)[1] == 4
    box = (Keep().eager(fn) if eager else Keep()(fn))(X)
    assert isinstance(box, Halves)
    assert_close(box.materialize(), jnp.cos(jnp.cos(X)))
    with pytest.raises(ValueError, match="already has"):
        jf.register_construct(primitive, Call())
