"""`public_api.txt` lists the public names, so that none changes by accident."""

import importlib
import importlib.metadata
import inspect
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxform
from jaxform.graph import Graph

PINNED = pathlib.Path(__file__).with_name("public_api.txt")
PACKAGES = "amp axes debug export graph harvest invert markers sparse testing train".split()
# Public functions return these, or pass them to the user's.
RETURNED = {
    "amp.report": "Explanation Fusion Product Recomputed Stored",
    "amp.tuning.tune": "Share Tuning",
    "debug.costs": "Cost Row UnknownLoop Work",
    "debug.drawing": "Drawing",
    "debug.magnitudes": "Line Ranges",
    "debug.nans": "Origin",
    "export._onnx.graph": "Graph",
    "invert.propagation": "Propagation",
    "testing.check": "Case Check",
    "train.state": "Evaluation",
    "_engine.run.tracing": "Traced",
    "_patterns.pattern": "Match",
}


def signature(fn):
    found = inspect.signature(fn)
    plain = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(found.replace(parameters=plain, return_annotation=found.empty))


def members(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("jaxform")]
    names = {n for base in own for n in (*vars(base), *inspect.get_annotations(base))}
    # An instance's own attributes are known from the docstring.
    sections = re.findall(r"^Attributes:\n((?: .*\n?)+)", inspect.getdoc(cls) or "", re.M)
    names |= set(", ".join(re.findall(r"^    (\w[\w, ]*):", "".join(sections), re.M)).split(", "))
    for member in sorted(
        n for n in names if (n and not n.startswith(("_", "tree_"))) or n == "__call__"
    ):
        value = inspect.getattr_static(cls, member, None)
        yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"


def lines():
    for package in ("jaxform", *(f"jaxform.{name}" for name in PACKAGES)):
        module = importlib.import_module(package)
        for name in module.__all__:
            value, name = getattr(module, name), f"{package}.{name}"
            is_class = inspect.isclass(value)
            if is_class and (name == "jaxform.Op" or "__init__" not in vars(value)):
                yield name
            else:
                yield name + (signature(value) if callable(value) else "")
            yield from members(name, value) if is_class else ()
    for path, names in RETURNED.items():
        for name in names.split():
            yield from members(name, getattr(importlib.import_module(f"jaxform.{path}"), name))


def test_names_and_signatures():
    assert list(lines()) == PINNED.read_text().splitlines()


def test_instances_have_the_attributes_that_are_pinned():
    program = jaxform.stage(jax.jit(jnp.sin), 1.0)
    (op,), graph = program.ops, Graph(program)
    instances = {"Program": program, "Op": op, "Body": op.bodies[0], "graph.Graph": graph}
    for name, instance in instances.items():
        pinned = re.findall(rf"^jaxform\.{name}\.(\w+)", PINNED.read_text(), re.M)
        assert pinned and set(pinned) <= set(dir(instance))


def test_the_version_is_the_packages():
    assert jaxform.__version__ == importlib.metadata.version("jaxform")
    assert f"\n## {jaxform.__version__}\n" in (PINNED.parents[1] / "CHANGELOG.md").read_text()


def python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_importing_needs_only_jax_and_patches_nothing():
    script = f"""
import sys, jax, jax.numpy, jax.extend.core
spaces = jax, jax.lax, jax.nn, jax.numpy
before, loaded = [dict(vars(space)) for space in spaces], set(sys.modules)
import jaxform
from jaxform import {", ".join(set(PACKAGES) - {"train"})}
print(all(getattr(s, name) is x for s, old in zip(spaces, before) for name, x in old.items()))
print({{name.partition(".")[0] for name in sys.modules.keys() - loaded}} & {{
    "equinox", "flatbuffers", "flax", "haiku", "onnx", "optax"
}})
"""
    assert python(script).stdout.split() == ["True", "set()"]


def test_shipped_transforms_load_on_first_use_even_inside_a_trace():
    script = """
import sys, jax, jax.numpy as jnp, jaxform as jf
print("jaxform.amp" in sys.modules, set(jf.__all__) <= set(dir(jf)), hasattr(jf, "absent"))
square = lambda x: jf.simplify(jf.autocast(lambda x: x @ x))(x).sum()
with jax.checking_leaks():
    print(jax.jit(square)(jnp.ones((4, 4))), square(jnp.ones((2, 2))))
"""
    assert python(script).stdout.split() == ["False", "True", "False", "64.0", "8.0"]


@pytest.mark.parametrize(
    ("missing", "extra", "use"),
    [
        ("optax", "train", "TrainStep"),
        ("onnx", "export", "to_onnx(abs, numpy.ones(1))"),
        ("flatbuffers", "export", "load('file')"),
    ],
)
def test_a_missing_extra_is_named(missing, extra, use):
    script = (
        f"import sys, numpy; sys.modules[{missing!r}] = None; import jaxform.{extra} as m; m.{use}"
    )
    assert f"needs {missing}. Install jaxform with its {extra!r} extra" in python(script).stderr
