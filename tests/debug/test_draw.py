import re
import shutil
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import gpt2
import jaxform as jf
from jaxform.debug import draw
from tests.corpus import PROGRAMS
from tests.helpers import here

X = jnp.ones((4, 4))
LINE = here() + 4


def nested(x):
    step = lambda c, _: (lax.cond(c[0, 0] > 0, lambda c: jnp.sin(c @ c), lax.neg, c), None)
    return lax.scan(step, x, length=3)[0]


def need_graphviz():
    if not shutil.which("dot"):
        pytest.skip("It needs Graphviz, which pip cannot install. CI has it.")


def texts(drawing):
    need_graphviz()
    root = ElementTree.fromstring(drawing.svg())
    tips = [v for node in root.iter() for k, v in node.attrib.items() if k.endswith("}title")]
    return [node.text for node in root.iter("{http://www.w3.org/2000/svg}text")], tips


def test_clusters_colours_and_tooltips():
    labels, tips = texts(draw(nested, X))
    assert {"scan x 3", "cond", "branch 1", "sin", "f32[4,4]"} <= set(labels)
    assert any(f"{__file__}:{LINE}" in tip for tip in tips)
    colours = lambda fn: set(re.findall(r'fillcolor="(#\w+)"', draw(fn, X).dot))
    assert len(colours(jf.autocast(nested, force="*")) - colours(nested)) == 1


def test_edges_follow_the_data_into_calls():
    dot = draw(lambda x, y: jax.jit(lambda a, b: lax.sin(b))(x, y), X, X).dot
    names = dict(re.findall(r'(n\d+) \[label="(\w+)', dot))
    edges = {(names[a], names[b]) for a, b in re.findall(r"(n\d+) -> (n\d+)", dot)}
    assert edges == {("y", "sin"), ("sin", "result")}


def test_depth():
    assert draw(nested, X, depth=0).nodes == 3
    assert "sin" not in texts(draw(nested, X, depth=1))[0]


@pytest.mark.parametrize("scan", [False, True])
def test_a_transformer_stays_readable(scan):
    params = jax.eval_shape(lambda: gpt2.random_params(100, 64, depth=6, context=8))
    assert 10 < draw(gpt2.loss, params, jnp.zeros(8, int), scan).nodes <= 120


@pytest.mark.parametrize("name", [*PROGRAMS][::4])
def test_any_program_can_be_drawn(name):
    program = PROGRAMS[name]()
    assert "result" in " ".join(texts(draw(program.fn, *program.args))[0])


def test_names_stay_text():
    name = 'a"]; <b>&amp; \\N {x}\\'
    labels, tips = texts(draw(jax.named_scope(name)(lambda d: -d[name]), {name: X}))
    assert name in labels
    assert f"d[{name!r}]" in labels
    assert f"d[{name!r}]" in tips


def test_saving(tmp_path, monkeypatch):
    need_graphviz()
    drawing = draw(nested, X)
    drawing.save(tmp_path / "a.svg")
    assert "<svg" in (tmp_path / "a.svg").read_text()
    with pytest.raises(ValueError, match=r"must end in \.svg"):
        drawing.save(tmp_path / "a.png")
    monkeypatch.setenv("PATH", str(tmp_path))
    drawing.save(tmp_path / "a.dot")
    assert (tmp_path / "a.dot").read_text() == drawing.dot
    with pytest.raises(FileNotFoundError, match="Install Graphviz"):
        drawing.save(tmp_path / "b.svg")
    assert not (tmp_path / "b.svg").exists()
    assert "Install Graphviz" in drawing._repr_html_()


def test_a_loops_test_reads_its_carry_and_decides_its_result():
    dot = draw(lambda x: lax.while_loop(lambda x: x < 9, lax.exp, x), jnp.float32(0)).dot
    names = dict(re.findall(r'(n\d+) \[label="(\w+)', dot))
    edges = {(names[a], names[b]) for a, b in re.findall(r"(n\d+) -> (n\d+)", dot)}
    assert edges >= {("carry", "lt"), ("lt", "while"), ("while", "result")}
