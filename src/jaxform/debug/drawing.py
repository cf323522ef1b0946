"""`draw`: a program as a Graphviz graph."""

from __future__ import annotations

import dataclasses
import html
import os
import pathlib
import shutil
import subprocess
from collections.abc import Callable, Iterator

from jaxform import stage
from jaxform._common.trees import PyTree

from . import graphs
from .graphs import Vertex

_READABLE = 120
_TOOLTIP_LINES = 10
_COLOURS = {
    "float64": "#cdb4f0",
    "float32": "#bcd9f5",
    "bfloat16": "#ffc98a",
    "float16": "#fff08a",
    "complex": "#f5b8d0",
    "int": "#c6e8bd",
    "uint": "#c6e8bd",
}
_SHAPES = {
    "input": "shape=ellipse",
    "output": "shape=ellipse peripheries=2",
    "operation": "shape=box",
    "summary": "shape=box3d",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Drawing:
    """What `draw` returns.

    Attributes:
        dot: The graph in Graphviz's language.
        nodes: How many nodes it has.
        depth: How many levels of constructs and scopes it opens.
    """

    dot: str
    nodes: int
    depth: int

    def svg(self) -> str:
        """The picture. It needs Graphviz's `dot` program."""
        program = shutil.which("dot")
        if program is None:
            raise FileNotFoundError(
                "Making an SVG needs Graphviz's dot program, which is not on the PATH. Install "
                "Graphviz (apt install graphviz, or brew install graphviz), or save a .dot file."
            )
        done = subprocess.run(
            [program, "-Tsvg"], input=self.dot, capture_output=True, encoding="utf-8"
        )
        if done.returncode:
            raise RuntimeError(f"Graphviz could not draw the graph: {done.stderr.strip()}")
        return done.stdout

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.svg` file, or a `.dot` or `.gv` one."""
        path = pathlib.Path(path)
        suffix = path.suffix.lower()
        if suffix not in (".svg", ".dot", ".gv"):
            raise ValueError(f"Cannot save {path}: its name must end in .svg, .dot or .gv.")
        path.write_text(self.svg() if suffix == ".svg" else self.dot, encoding="utf-8")

    def __repr__(self) -> str:
        return f"A graph of {self.nodes} nodes, to depth {self.depth}. Save it as .svg or .dot."

    def _repr_html_(self) -> str:
        try:
            svg = self.svg()
        except FileNotFoundError as error:
            return f"<p>{html.escape(str(error))}</p><pre>{html.escape(self.dot)}</pre>"
        return svg[svg.index("<svg") :]


def draw(fn: Callable[..., PyTree], *args: PyTree, depth: int | None = None) -> Drawing:
    """Draw the program of `fn(*args)`. Nothing runs, and arguments may be only shapes.

    Constructs and named scopes are nested clusters. A node's colour is its dtype, and its tooltip
    its source line. If there would be too many nodes to read, each source line becomes one.

    Args:
        fn: The function.
        *args: Its arguments.
        depth: How many levels of clusters to open. By default, as many as stay readable.
    """
    if depth is not None and (type(depth) is not int or depth < 0):
        raise ValueError(f"depth must be None or an integer from 0 up, not {depth!r}.")
    nodes = graphs.build(stage(fn, *args))
    deepest = max(map(graphs.level, nodes), default=0)
    depths = range(deepest, -1, -1) if depth is None else [min(depth, deepest)]
    for level, by_line in [(depths[0], False), *((level, True) for level in depths)]:
        shown = graphs.condense(nodes, level, by_line=by_line)
        if len(shown) <= _READABLE:
            break
    return Drawing("\n".join(_statements(shown)) + "\n", len(shown), level)


def _quote(text: str, *, twice: bool = False) -> str:
    """Graphviz reads backslashes and HTML entities even in a quoted string."""
    text = "".join(c if c.isprintable() or c == "\n" else "?" for c in text)
    text = text.replace("\\", "\\\\" * (1 + twice)).replace('"', '\\"').replace("\n", "\\n")
    return '"' + text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;") + '"'


def _attributes(node: Vertex) -> str:
    dtypes = [str(type_.dtype) for type_ in node.types if hasattr(type_, "dtype")]
    colour = next(
        (c for name, c in _COLOURS.items() if dtypes and dtypes[0].startswith(name)), "#eeeeee"
    )
    types = [type_.str_short(short_dtypes=True) for type_ in node.types[:2]]
    label = "\n".join(
        filter(None, [node.label, ", ".join(types) + ", ..." * (len(node.types) > 2)])
    )
    tooltip = "\n".join(map(str, node.sources[:_TOOLTIP_LINES])) or node.label
    text = f"label={_quote(label)} tooltip={_quote(tooltip, twice=True)}"
    return f'{text} fillcolor="{colour}" {_SHAPES[node.role]}'


def _statements(nodes: list[Vertex]) -> Iterator[str]:
    yield "digraph program {"
    yield 'graph [fontname="Helvetica" fontsize=10 ranksep=0.25 nodesep=0.2 labeljust=l]'
    yield 'node [fontname="Helvetica" fontsize=10 style=filled height=0.3 color="#666666"]'
    yield 'edge [arrowsize=0.6 color="#666666"]'
    names = {node: f"n{i}" for i, node in enumerate(nodes)}
    opened: tuple[graphs.Cluster, ...] = ()
    for node in nodes:
        while opened != node.groups[: len(opened)]:
            opened = opened[:-1]
            yield "}"
        for group in node.groups[len(opened) :]:
            style = "dashed" if group.is_scope else "rounded"
            yield f"subgraph cluster_{group.number} {{ label={_quote(group.label)} style={style}"
        opened = node.groups
        yield f"{names[node]} [{_attributes(node)}]"
    yield "}" * len(opened)
    for node in nodes:
        for source, is_late in node.reads.items():
            yield f"{names[source]} -> {names[node]}" + " [style=dashed constraint=false]" * is_late
    yield "}"
