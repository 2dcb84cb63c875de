"""scikit-learn's `prior__field` names for the fields of priors.

Priors are immutable and may be shared between estimators, so setting a field makes a new prior.
"""

from dataclasses import is_dataclass, replace
from typing import Any

from bayesda.inference.config import ALLOWED_PRIORS


def get_prior_params(params: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of every prior in `params`, recursively, keyed by their nested names."""
    nested: dict[str, Any] = {}
    for name, value in params.items():
        if is_dataclass(value):
            field_params = {f"{name}__{field}": entry for field, entry in vars(value).items()}
            nested |= field_params | get_prior_params(field_params)
    return nested


def set_prior_params(params: dict[str, Any], nested: dict[str, Any]) -> dict[str, Any]:
    """Return `params` with the `nested` fields set."""
    params = dict(params)
    for path in sorted(nested, key=len):  # set a prior before its fields
        name, _, subpath = path.partition("__")
        if name not in params:
            raise ValueError(f"Invalid parameter {path!r}. Valid parameters are: {sorted(params)}.")
        prior = _make_default_prior(name, subpath) if params[name] is None else params[name]
        params[name] = _replace_field(prior, subpath, nested[path])
    return params


def _make_default_prior(name: str, path: str) -> Any:
    """Return the first allowed prior for parameter `name` that has the field in `path`, or else the first allowed."""
    priors = [prior_type() for prior_type in ALLOWED_PRIORS.get(name, ())] or [None]
    return next((prior for prior in priors if hasattr(prior, path.partition("__")[0])), priors[0])


def _replace_field(prior: Any, path: str, value: Any) -> Any:
    field, _, subpath = path.partition("__")
    fields = vars(prior) if is_dataclass(prior) else {}
    if field not in fields:
        raise ValueError(f"Invalid parameter {field!r} for {prior!r}. Valid parameters are: {list(fields)}.")
    return replace(prior, **{field: _replace_field(fields[field], subpath, value) if subpath else value})
