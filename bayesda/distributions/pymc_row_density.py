"""The log density that a user's PyMC model gives each row under a label, as a function of its parameters.

The model's observed variables and Potentials are its terms. Their graph is cut at the free variables, and at any
Deterministic that does not depend on the rows, so that evaluation needs only the draws of those variables.
"""

import threading
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.logprob.utils import local_check_parameter_to_ninf_switch, local_remove_check_parameter
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.scalar import Cast
from pytensor.xtensor.type import XTensorType, as_xtensor

from bayesda.utils.arrays import Array
from bayesda.utils.precision import use_float64

# A compiled function has a single input buffer, so concurrent calls must be serialized.
_evaluation_lock = threading.Lock()


class LogDensityTerms(NamedTuple):
    """Log densities (n, ...): the sum of the terms that depend on the label but not on X, and the sum of the rest."""

    label_term: Array
    feature_term: Array


def depends_on(outputs: list[Any], inputs: list[Any], blockers: list[Any]) -> bool:
    """Return whether `outputs` depend on any of `inputs`, other than through `blockers`."""
    return not set(inputs).isdisjoint(ancestors(outputs, blockers=blockers))


def find_row_dims(model: pm.Model) -> list[str]:
    """Return the named dimensions of `model` that index the rows."""
    n_rows = len(model["y"].get_value())
    leading_dims = {dims[0] for dims in model.named_vars_to_dims.values() if dims and dims[0]}
    data_variables = [model["X"], model["y"], *model.observed_RVs, *model.potentials]
    data_dims = {model.named_vars_to_dims.get(variable.name, [None])[0] for variable in data_variables}
    return [
        dim for dim in sorted(leading_dims & data_dims) if model.dim_lengths[dim].eval(mode="FAST_COMPILE") == n_rows
    ]


def find_parameters(model: pm.Model) -> list[Any]:
    """Return the free variables of `model`, and the Deterministics that do not depend on the rows."""
    row_inputs = [
        model["X"],
        model["y"],
        *model.observed_RVs,
        *(model.dim_lengths[dim] for dim in find_row_dims(model)),
    ]
    return [
        *model.free_RVs,
        *(variable for variable in model.deterministics if not depends_on([variable], row_inputs, model.free_RVs)),
    ]


def _match_type(tensor: Any, variable: Any) -> Any:
    """Return `tensor` with the named dimensions of `variable`, if that is a `pymc.dims` variable."""
    return as_xtensor(tensor, variable.dims) if isinstance(variable.type, XTensorType) else tensor


def _convert_to_tensor(variable: Any, first_dims: list[str]) -> Any:
    """Return a `pymc.dims` variable as a tensor without named dimensions, with any of `first_dims` leading."""
    if not isinstance(variable.type, XTensorType):
        return variable
    return variable.transpose(*first_dims, ..., missing_dims="ignore").values


def make_input(variable: Any) -> Any:
    """Return an input tensor with the name, dtype and shape of `variable`."""
    return pt.tensor(variable.name, dtype=variable.type.dtype, shape=variable.type.shape)


def build_log_density_terms(model: pm.Model, inputs: dict[Any, Any]) -> dict[str, Any]:
    """Return the log density of each observed variable and Potential, with `inputs` substituted for the parameters."""
    inputs = {variable: _match_type(tensor, variable) for variable, tensor in inputs.items()}
    values = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    first_dims = find_row_dims(model)
    terms = {
        potential.name: _convert_to_tensor(clone_replace(potential, inputs | values), first_dims)
        for potential in model.potentials
    }
    for rv, value in values.items():
        other_values = {other: other_value for other, other_value in values.items() if other is not rv}
        term = _convert_to_tensor(pm.logp(clone_replace(rv, inputs | other_values), value, warn_rvs=False), first_dims)
        if value.owner and isinstance(getattr(value.owner.op, "scalar_op", None), Cast) and value.dtype[:3] == "int":
            # PyMC would truncate a count of 2.5 to 2.
            is_integer = pt.eq(*(_convert_to_tensor(side, first_dims) for side in (value, value.owner.inputs[0])))
            term = pt.switch(is_integer.all(axis=tuple(range(term.ndim, value.ndim))), term, np.nan)
        terms[rv.name] = term
    return terms


@dataclass(frozen=True, eq=False)
class RowDensity:
    """A graph from rows `X` (n, p), a class code `label` and the `parameters` to `LogDensityTerms`. It holds no rows.

    `constants` are the values of the model's other `pm.Data`. `observes_label` says whether it observes y.
    As in PyMC, `terms` are -inf where a distribution's parameter is invalid. `lazy_terms` are for comparing densities
    at arbitrary rows, so they omit those checks. They also skip an observed variable that has no rows, on which
    PyTensor's interpreter fails.
    """

    X: Any
    label: Any
    parameters: dict[str, Any]
    terms: LogDensityTerms
    lazy_terms: LogDensityTerms
    constants: dict[str, Array]
    observes_label: bool

    @classmethod
    @use_float64()
    def from_model(cls, model: pm.Model) -> RowDensity:
        """Build the graph of `model`. All rows get the same label, so a term for one class has all rows or none."""
        inputs = {variable: make_input(variable) for variable in find_parameters(model)}
        data_X, data_y = model["X"], model["y"]
        X, label = make_input(data_X), pt.scalar("label", dtype=data_y.dtype)
        n_rows = X.shape[0]
        terms = {
            name: node
            for name, node in build_log_density_terms(model, inputs).items()
            if depends_on([node], [data_X, data_y], [])
        }
        ancestor_nodes = set(ancestors(terms.values()))
        other_data = [data for data in model.data_vars if data in ancestor_nodes and data not in (data_X, data_y)]
        lengths = {length: length.eval(mode="FAST_COMPILE") for length in model.dim_lengths.values()}
        lengths |= {model.dim_lengths[dim]: n_rows for dim in find_row_dims(model)}
        replacements = {data_X: X, data_y: pt.alloc(label, n_rows)}
        replacements |= {
            old: pt.as_tensor(new).astype(old.dtype) for old, new in lengths.items() if old in ancestor_nodes
        }
        replacements |= {data: pt.constant(data.get_value()) for data in other_data}
        replacements = {old: _match_type(new, old) for old, new in replacements.items()}

        def sum_by_row(name: str, lazily: bool) -> Any:
            sums = terms[name].reshape((n_rows, terms[name].size // n_rows)).sum(axis=1)
            value = model.rvs_to_values.get(model[name])
            return (
                pytensor.ifelse(value.size > 0, sums, pt.zeros((n_rows,), sums.dtype))
                if lazily and value is not None
                else sums
            )

        def sum_terms(lazily: bool) -> LogDensityTerms:
            totals = [pt.zeros((n_rows,)), pt.zeros((n_rows,))]
            for name, term in terms.items():
                totals[depends_on([term], [data_X], [])] += sum_by_row(name, lazily)
            check_rewrite = in2out(local_remove_check_parameter if lazily else local_check_parameter_to_ninf_switch)
            return LogDensityTerms(
                *rewrite_graph(clone_replace(totals, replacements), ("lower_xtensor",), custom_rewrite=check_rewrite)
            )

        outputs = sum_terms(lazily=False)
        required_nodes = set(ancestors(outputs))
        observes_y = any(
            depends_on([value], [data_y], []) and not depends_on([value], [data_X], [])
            for value in map(model.rvs_to_values.get, model.observed_RVs)
        )
        return cls(
            X=X,
            label=label,
            parameters={node.name: node for node in inputs.values() if node in required_nodes},
            terms=outputs,
            lazy_terms=sum_terms(lazily=True),
            constants={data.name: data.get_value() for data in other_data},
            observes_label=observes_y or not all(depends_on([term], [data_X], []) for term in terms.values()),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}  # without the compiled functions

    @use_float64()
    def _compile(self, parameters: list[Any], terms: list[Any], mode: str | None) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "PyTensor could not link to a BLAS")
            return pytensor.function([self.X, self.label, *parameters], terms, mode=mode, on_unused_input="ignore")

    @cached_property
    def _interpreted_function(self) -> Any:
        return self._compile(list(self.parameters.values()), list(self.lazy_terms), "FAST_COMPILE")

    @cached_property
    @use_float64()
    def _vectorized_function(self) -> Any:
        stacked = {
            parameter: pt.tensor(dtype=parameter.dtype, shape=(None, *parameter.type.shape))
            for parameter in self.parameters.values()
        }
        return self._compile(list(stacked.values()), vectorize_graph(list(self.terms), stacked), None)

    def evaluate_at_point(self, X: Array, k: int, point: dict[str, Array]) -> LogDensityTerms:
        """Return the terms (n,) at one `point` in parameter space. This needs no compilation, so validation uses it."""
        with _evaluation_lock, np.errstate(all="ignore"):
            return LogDensityTerms(*self._interpreted_function(*self._build_arguments(X, k, point)))

    def __call__(self, X: Array, k: int, draws: dict[str, Array]) -> LogDensityTerms:
        """Return the terms (n, S) of rows `X` in class `k`, under `draws` (S, ...) of the parameters."""
        shape = (len(next(iter(draws.values()))), len(X))
        with _evaluation_lock, np.errstate(all="ignore"):
            terms = LogDensityTerms(
                *(
                    np.broadcast_to(term, shape).T
                    for term in self._vectorized_function(*self._build_arguments(X, k, draws))
                )
            )
        # PyMC checks a parameter for all rows at once, so one row can fail the whole batch. Bisection isolates it.
        has_failed = ~np.isfinite(np.add(*terms)).any(axis=0)
        if len(X) == 1 or not has_failed.any():
            return terms
        failed_draws = {name: values[has_failed] for name, values in draws.items()}
        halves = [self(rows, k, failed_draws) for rows in np.array_split(X, 2)]
        corrected = np.array(terms)
        corrected[..., has_failed] = np.concatenate(halves, axis=1)
        return LogDensityTerms(*corrected)

    def _build_arguments(self, X: Array, k: int, values: dict[str, Array]) -> list[Array]:
        if self.X.dtype[:3] == "int" and (X % 1).any():
            raise ValueError(
                "The model was fitted to integers, but X has non-integer values. If they are valid, refit the model "
                "to X.astype(float)."
            )
        if self.X.dtype[:3] == "int" and np.abs(X).max() > np.iinfo(self.X.dtype).max:
            raise ValueError(
                f"X has a value of magnitude {np.abs(X).max():g}, which overflows the {self.X.dtype} that pm.Data "
                "uses for integers. Fit to X.astype(float) to score such rows."
            )
        parameters = [np.asarray(values[name], parameter.dtype) for name, parameter in self.parameters.items()]
        return [np.ascontiguousarray(X, self.X.dtype), np.array(k, self.label.dtype), *parameters]
