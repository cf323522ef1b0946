import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxform as jf
from tests.helpers import Swap, here

X = jnp.ones(3)
LINE = here() + 4


def nested(x):
    return jax.jit(lambda x: lax.scan(lambda c, _: (jnp.sin(c), None), x, length=2)[0])(x)


class Broken(jf.Transform):
    answer: object

    @jf.rule(lax.sin_p)
    def sin(self, op, x):
        return self.answer(x)


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(
    ("answer", "kind", "message"),
    [
        (lambda x: 1 / 0, ZeroDivisionError, "division by zero"),
        (lambda x: x[:2], TypeError, r"returned f32\[2\], but must return f32\[3\]"),
        (lambda x: x.astype(jnp.float16), TypeError, r"returned f16\[3\]"),
        (lambda x: (x, x), TypeError, "2 result"),
        (lambda x: None, TypeError, "returned None"),
        (lambda x: "x", TypeError, "not an array"),
    ],
)
def test_a_faulty_rule_is_located(answer, kind, message, eager):
    transform = Broken(answer)
    with pytest.raises(kind, match=message) as caught:
        (transform.eager(nested) if eager else transform(nested))(X)
    for part in ("sin(f32[3])", f"{__file__}:{LINE}", "inside jit > scan"):
        assert str(caught.value).count(part) == 1


def test_python_control_flow_points_to_the_eager_front_end():
    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"Transform\.eager"):
        Swap()(lambda x: x if x > 0 else -x)(1.0)


def test_only_functions_can_be_transformed():
    with pytest.raises(TypeError, match="transforms a function"):
        Swap()(3)


def test_a_result_that_hides_a_tracer_is_refused():
    class Result:
        def __init__(self, value):
            self.value = value

    with pytest.raises(TypeError, match=r"\.value but is not a pytree"):
        Swap()(lambda x: Result(x + 1))(X)


@pytest.mark.parametrize(
    ("release", "warnings"), [("minor, 99", []), ("99 if minor > 10 else 9, 0", [True])]
)
def test_an_untested_release_works_and_warns_once_unless_it_is_a_patch(release, warnings):
    script = f"""
import warnings, jax
minor = jax.__version_info__[1]
jax.__version_info__ = (0, {release})
from jax import lax
import jaxform as jf
class Swap(jf.Transform):
    @jf.rule(lax.sin_p)
    def sin(self, op, x):
        return lax.cos(x)
with warnings.catch_warnings(record=True, action="always") as caught:
    values = [float(Swap()(jax.jit(lax.sin))(0.0)) for _ in range(2)]
print(values, ["tested on" in str(w.message) for w in caught])
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stdout.strip() == f"[1.0, 1.0] {warnings}"
