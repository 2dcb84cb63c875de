"""Serialize labels and estimator arguments as JSON that preserves their types."""

from collections.abc import Mapping
from datetime import date, timedelta
from typing import Any

import numpy as np
import pandas as pd

from bayesda.priors.horseshoe import Horseshoe
from bayesda.priors.inverse_wishart import InverseWishart
from bayesda.priors.jeffreys import Jeffreys
from bayesda.priors.lkj import LKJ
from bayesda.priors.means import NormalMeans
from bayesda.priors.proportions import Dirichlet
from bayesda.priors.scales import LogNormal, get_distribution_name
from bayesda.priors.student_t import StudentT
from bayesda.utils.arrays import Array

# Keyed by their names in the file. Their arguments are public API, and so are as stable as the format.
_PRIOR_CLASSES: dict[str, type] = {
    "lkj": LKJ,
    "log_normal": LogNormal,
    "inverse_wishart": InverseWishart,
    "jeffreys": Jeffreys,
    "horseshoe": Horseshoe,
    "normal_means": NormalMeans,
    "dirichlet": Dirichlet,
    "student_t": StudentT,
}


def write_array(array: Array) -> dict[str, Any]:
    """Serialize a small array of any dtype."""
    flat = array.ravel()
    match array.dtype.kind:
        case "m" | "M":
            entries = flat.astype(np.int64).tolist()
        case "S":
            entries = np.strings.decode(flat, "latin-1").tolist()
        case "f" | "c":
            entries = flat.real.astype(float).tolist()
        case _:
            entries = [write_value(entry) for entry in flat.tolist()]
    return {
        "dtype": "T" if array.dtype.kind == "T" else array.dtype.str,
        "shape": list(array.shape),
        "entries": entries,
    }


def read_array(serialized: dict[str, Any]) -> Array:
    """Invert `write_array`."""
    dtype = np.dtype(serialized["dtype"])
    entries = [entry.encode("latin-1") if dtype.kind == "S" else read_value(entry) for entry in serialized["entries"]]
    return np.array(entries, dtype).reshape(serialized["shape"])


def write_value(value: Any) -> Any:
    """Serialize a number, string, date, prior, or container of these."""
    if isinstance(value, pd.Timestamp | pd.Timedelta):
        value = value.to_numpy()
    elif isinstance(value, date | timedelta):
        value = np.datetime64(value) if isinstance(value, date) else np.timedelta64(value)
    if isinstance(value, np.datetime64 | np.timedelta64 | bytes):
        return {"scalar": write_array(np.array(value))}
    if isinstance(value, np.generic):
        return float(value) if isinstance(value, np.floating) else value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    for name, prior_class in _PRIOR_CLASSES.items():
        if isinstance(value, prior_class):
            return {"prior": name, "arguments": {key: write_value(entry) for key, entry in vars(value).items()}}
    if isinstance(value, pd.DataFrame):
        value = dict(value.iterrows())
    if isinstance(value, Mapping | pd.Series):
        return {"mapping": [[write_value(key), write_value(entry)] for key, entry in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [write_value(entry) for entry in value]}
    if hasattr(value, "owner"):
        return get_distribution_name(value)
    array = np.asarray(value)
    return float(value) if array.dtype == object and not array.ndim else {"array": write_array(array)}  # a Fraction


def read_value(serialized: Any) -> Any:
    """Invert `write_value`. A Series or DataFrame is restored as a dict, and a PyMC distribution as its name."""
    match serialized:
        case {"scalar": array}:
            return read_array(array)[()]
        case {"array": array}:
            return read_array(array)
        case {"prior": name, "arguments": arguments}:
            return _PRIOR_CLASSES[name](**{key: read_value(entry) for key, entry in arguments.items()})
        case {"mapping": pairs}:
            return {read_value(key): read_value(entry) for key, entry in pairs}
        case {"list": entries}:
            return [read_value(entry) for entry in entries]
        case {"tuple": entries}:
            return tuple(read_value(entry) for entry in entries)
    return serialized
