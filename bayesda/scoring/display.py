"""Text and HTML rendering of reports, for terminals and notebooks."""

from abc import ABC, abstractmethod
from html import escape

import pandas as pd

from bayesda.utils.progress import progress_bar

type Section = tuple[str, str | pd.DataFrame]


def _format_number(value: float) -> str:
    return f"{value:.3g}" if abs(value) < 1000 else f"{value:,.0f}"


class Report(ABC):
    """A report with a title and a list of sections, each a heading with text or a table."""

    @abstractmethod
    def _sections(self) -> tuple[str, list[Section]]: ...

    @progress_bar("Tabulating")
    def __repr__(self) -> str:
        title, sections = self._sections()
        bodies = (
            (heading, body if isinstance(body, str) else body.to_string(float_format=_format_number, na_rep="-"))
            for heading, body in sections
        )
        return "\n\n".join([title, *(f"{heading}\n{body}" for heading, body in bodies)])

    @progress_bar("Tabulating")
    def _repr_html_(self) -> str:
        title, sections = self._sections()
        fragments = [f"<p><strong>{escape(title).replace('\n', '<br>')}</strong></p>"]
        for heading, body in sections:
            fragments.append(f"<p><em>{escape(heading).replace('\n', '<br>')}</em></p>")
            if isinstance(body, str):
                fragments.append(f"<p>{escape(body).replace('\n', '<br>')}</p>")
            else:
                fragments.append(body.to_html(float_format=_format_number, na_rep="-"))
        # These classes stop MathJax from typesetting a label that holds dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(fragments)}</div>'
