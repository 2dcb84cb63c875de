"""The document type and the dispatcher that all schema modules use. See `schema.py`."""

from functools import singledispatch
from typing import Any

type Document = dict[str, Any]


@singledispatch
def write_kind(component: Any) -> Document:
    """Serialize a polymorphic `component`, recording its type under the key "kind"."""
    raise TypeError(f"The saved format does not support {type(component).__name__}.")
