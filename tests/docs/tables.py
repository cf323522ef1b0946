"""The parts of the manual that come from the code. `make tables` writes them again."""

import collections
import functools
import pathlib
import re
import textwrap

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.sharding import PartitionSpec as P

import jaxform as jf
from jaxform import harvest
from jaxform._analysis import primitives
from jaxform.export._onnx.convert import RULES as ONNX_RULES
from jaxform.invert import formulas
from jaxform.invert.rules import RULES as INVERT_RULES
from jaxform.sparse import rules as sparse_rules
from tests.composition import pairs
from tests.helpers import mesh

DOCS = pathlib.Path(__file__).parents[2] / "docs"
PLACE = re.compile(r"(<!-- generated: (\w+) -->\n)(.*?)(<!-- end -->)", re.S)


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def listing(heading, groups):
    rows = [(name, ", ".join(f"`{x}`" for x in sorted(names))) for name, names in groups.items()]
    return table([heading, "Primitives"], rows)


def onnx():
    """The primitives in JAX's public modules that have no rule."""

    def missing(*modules):
        held = (getattr(m, name) for m in modules for name in dir(m) if name.endswith("_p"))
        return {primitive.name for primitive in held} - ONNX_RULES.keys()

    inlined = "call closed_call custom_jvp_call custom_vjp_call eval_jaxpr jit remat2"
    transient = "custom_lin dce_sink"  # No finished program holds these.
    algebra = missing(lax.linalg) | {"custom_linear_solve"}
    rest = missing(lax, core.primitives) - algebra - primitives.names(f"{inlined} {transient}")
    return listing("Missing", {"Linear algebra": algebra, "Others": rest})


def invert():
    general = primitives.ELEMENTWISE | primitives.IDENTITIES | primitives.REARRANGEMENTS
    special = {
        "cond": "Given the branch that was taken",
        "cumsum": "Given its whole result",
        "custom_linear_solve": "If its solver can be inverted, as that of `jnp.linalg.solve` can",
        "dot_general": "Given a square matrix",
        "triangular_solve": "Given the matrix",
        **dict.fromkeys(("scatter-add", "scatter-mul", "scatter-sub"), "Given the updates"),
        "scan": "If its body can be inverted",
        "select_n": "Given a constant mask",
    }
    assert special.keys() == (INVERT_RULES.keys() - general) | {"select_n"}
    counts = {name: len(found) for name, found in formulas.BY_PRIMITIVE.items()}
    groups = {
        "Elementwise": [name for name, count in counts.items() if count == 1],
        "Given the other operand": [name for name, count in counts.items() if count == 2],
        "Whole functions of `jax.numpy`, `jax.nn` and `jax.scipy`": formulas.BY_CALL,
        "Given constant indices": primitives.REARRANGEMENTS,
        **{when: [name for name in special if special[name] == when] for when in special.values()},
    }
    return listing("When", groups)


def sparse():
    rules = sparse_rules.RULES
    groups = {
        "On each stored entry": sparse_rules._ENTRY_BY_ENTRY | sparse_rules._KEEP_ZERO,
        "With a constant that keeps zero at zero": primitives.names(
            "clamp integer_pow max min pow"
        ),
        "With a sparse array, or a dense one of the same shape": {
            name for name in rules if rules[name] is rules["add"]
        },
        "By a dense array": {"div"},
        "With sparse or dense arrays": {"conv_general_dilated", "dot_general", "mul"},
    }
    rest = rules.keys() - set().union(*groups.values())
    return listing("How", groups | {"Shapes, sums and casts": rest})


def harvest_modes():
    def in_test(f):
        return lambda x: lax.while_loop(lambda x: f(x)[0] < 2, lambda x: x + 1, x)

    def with_custom_vjp(f):
        wrapped = jax.custom_vjp(f)
        wrapped.defvjp(lambda x: (f(x), None), lambda _, g: (g,))
        return wrapped

    wraps = {
        "`jit`": jax.jit,
        "`checkpoint`": jax.checkpoint,
        "`custom_vjp`": with_custom_vjp,
        "`cond`, in both branches": lambda f: lambda x: lax.cond(x[0] > 0, f, f, x),
        "`scan` of 3 steps": lambda f: (
            lambda x: lax.scan(lambda x, _: (f(x), None), x, length=3)[0]
        ),
        "`while`, in its body": lambda f: lambda x: lax.while_loop(lambda x: x[0] < 0, f, x),
        "`while`, in its test": in_test,
        "`shard_map` over 2 shards": lambda f: jax.shard_map(
            f, mesh=mesh(2), in_specs=P("i"), out_specs=P("i")
        ),
        "`custom_linear_solve`": lambda f: (
            lambda x: lax.custom_linear_solve(lambda v: v, x, lambda _, b: f(b))
        ),
    }
    sow_as = lambda mode, x: harvest.sow(x, tag="t", name="x", mode=mode)
    sows = {
        f'`"{mode}"`': functools.partial(sow_as, mode) for mode in ("strict", "clobber", "append")
    }
    sows["`sow_cond`"] = lambda x: harvest.sow_cond(x, x[0] > 0, tag="t", name="x")

    def reaped(fn):
        try:
            return f"`{list(jax.eval_shape(harvest.reap(fn, tag='t'), jnp.ones(8))['x'].shape)}`"
        except (ValueError, jf.UnsupportedError):
            return "refused"

    rows = [[name, *(reaped(wrap(sow)) for sow in sows.values())] for name, wrap in wraps.items()]
    return table(["Shape reaped from 8 elements in", *sows], rows)


def composition():
    numbers = {reason: str(i) for i, reason in enumerate(pairs.REASONS, 1)}
    alike = collections.defaultdict(list)
    for outer in (*pairs.ENTRIES, *pairs.INSPECTIONS):
        cells = (numbers.get(pairs.refusal(inner, outer), "✓") for inner in pairs.ENTRIES)
        alike[tuple(cells)].append(outer)
    rows = [[", ".join(outers), *cells] for cells, outers in alike.items()]
    notes = (
        textwrap.fill(f"{number}. {reason.why}", 100, subsequent_indent="   ") + "\n"
        for reason, number in numbers.items()
    )
    return table(["Outer ↓, inner →", *pairs.ENTRIES], rows) + "\n" + "".join(notes)


TABLES = {
    "onnx": onnx,
    "invert": invert,
    "sparse": sparse,
    "harvest": harvest_modes,
    "composition": composition,
}


def regenerated(text):
    return PLACE.sub(lambda found: f"{found[1]}\n{TABLES[found[2]]()}\n{found[4]}", text)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(regenerated(page.read_text()))
