"""Reports that print as text and render in a notebook."""

import abc
import html
import os
from collections.abc import Sequence
from typing import Any, NamedTuple


class Table(NamedTuple):
    """Rows under headings. A heading that ends in ">" aligns its column to the right."""

    headings: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def as_text(self) -> str:
        lines = [[h.rstrip(">") for h in self.headings], *([*map(str, row)] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        pads = [str.rjust if h.endswith(">") else str.ljust for h in self.headings]
        return "\n".join(
            "  ".join(pad(c, w) for pad, c, w in zip(pads, line, widths, strict=True)).rstrip()
            for line in lines
        )

    def as_html(self) -> str:
        sides = ["right" if h.endswith(">") else "left" for h in self.headings]

        def line(tag: str, cells: Sequence[Any]) -> str:
            return "".join(
                f'<{tag} style="text-align:{side}">{html.escape(str(cell))}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )

        lines = [line("th", [h.rstrip(">") for h in self.headings])]
        lines += [line("td", row) for row in self.rows]
        return f"<table>{''.join(f'<tr>{cells}</tr>' for cells in lines)}</table>"


class Printable(abc.ABC):
    """A report made of paragraphs and tables."""

    @abc.abstractmethod
    def _sections(self) -> Sequence[str | Table]: ...

    def __repr__(self) -> str:
        return "\n\n".join(s if isinstance(s, str) else s.as_text() for s in self._sections())

    def _repr_html_(self) -> str:
        return "".join(
            f'<p style="white-space:pre-wrap">{html.escape(s)}</p>'
            if isinstance(s, str)
            else s.as_html()
            for s in self._sections()
        )


def place(source: Any) -> str:
    return f"{os.path.basename(source.file)}:{source.line}"


def quantity(number: Any, unit: str = "") -> str:
    """A number with an SI prefix, such as `1.5 MB`. A symbolic size is shown as it is."""
    if not isinstance(number, int | float):
        return f"{number} {unit}".rstrip()
    prefix = ""
    for larger in "kMGTPE":
        if number < 999.5:
            break
        number, prefix = number / 1000, larger
    return f"{number:.3g} {prefix}{unit}".rstrip()
