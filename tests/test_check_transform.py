import itertools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxform as jf
from jaxform.testing import check_transform
from tests.helpers import Count, Halves, Swap, SwapBoxed

X = jnp.array([0.3, -0.7])


def fn(x, options):
    return {"y": jnp.sin(x * options["power"]), "label": "text"}


def failures(transform, **options):
    with pytest.raises(AssertionError, match="disagrees with itself") as caught:
        check_transform(transform, jnp.sin, X, **options)
    return caught.value.report.failures


@pytest.mark.parametrize(
    ("transform", "x", "state", "cases"),
    [
        (SwapBoxed(), Halves(X, X), None, 86),
        (Count(), X, 0, 87),
        (lambda f: Swap()(f), X, None, 43),
    ],
)
def test_sound_transforms_pass(transform, x, state, cases):
    report = check_transform(transform, fn, x, {"power": 2}, state=state)
    assert {case.outcome for case in report.cases} == {"agrees"}
    assert len(report.cases) == cases


def test_a_rule_that_counts_in_python_is_caught():
    counter = itertools.count()

    class Impure(jf.Transform):
        @jf.rule(lax.sin_p)
        def sin(self, op, x):
            return x + next(counter)

    assert {case.outcome for case in failures(Impure())} == {"disagrees"}


def test_a_rule_that_differs_in_loops_is_caught():
    class Shallow(Swap):
        def sin(self, op, x):
            return op(x) if "while" in op.inside else super().sin(op, x)

    assert {case.inside for case in failures(Shallow())} == {"while"}


def test_a_wrong_join_is_caught():
    class Lossy(Halves):
        def join(self, other):
            return self, Lossy(other, other)

    class Boxing(jf.Transform):
        @jf.rule(lax.sin_p)
        def sin(self, op, x):
            return Lossy(x, x)

    assert {case.inside for case in failures(Boxing())} == {"cond of custom_vjp"}


def test_a_wrong_merge_is_caught():
    class Forgetful(Count):
        def merge_shards(self, before, after, axes):
            return lax.psum(after - before, axes)

    assert {case.inside for case in failures(Forgetful(), state=5)} == {
        "shard_map",
        "two idle shards",
    }


def test_a_merge_that_is_wrong_only_for_several_shards_is_caught():
    class Multiplying(Count):
        def merge_shards(self, before, after, axes):
            return lax.psum(after, axes)

    assert {case.inside for case in failures(Multiplying(), state=0)} == {"two idle shards"}


def test_a_function_that_no_rule_touches_is_no_check():
    with pytest.warns(UserWarning, match="no rule is checked"):
        check_transform(lambda f: Swap()(f), lambda: jnp.zeros(()))


def test_a_refusal_is_listed_and_is_no_failure():
    class Unmerged(Count):
        merge_shards = jf.Transform.merge_shards

    report = check_transform(Unmerged(), jax.jit(jnp.sin), X, state=0)
    assert {case.inside for case in report.cases if case.outcome == "refuses"} == {"shard_map"}
    assert "merge_shards" in str(report)


def test_a_class_is_not_a_transform():
    with pytest.raises(TypeError, match="instance"):
        check_transform(Swap, jnp.sin, X)


def test_a_gradient_that_is_zero_but_for_rounding_is_no_disagreement():
    fn = lambda x, shift: jax.nn.softmax(jnp.sin(x) + shift)
    assert not check_transform(lambda f: Swap()(f), fn, X, jnp.float32(0.3)).failures
