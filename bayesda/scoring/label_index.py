"""The coordinate `label`, an alias for selecting classes, since `class` cannot be a keyword argument.

ArviZ 1.4 stacks its summaries along a new dimension that is also named `label`. It fails if `label` is already a
dimension, or a coordinate of only some of the variables.
"""

from collections.abc import Hashable
from typing import Any

import xarray as xr


class LabelIndex(xr.indexes.PandasIndex):
    """An index whose coordinate is omitted from the arrays of `az.summary`."""

    __slots__ = ()

    def should_add_coord_to_array(self, name: Hashable, var: xr.Variable, dims: set[Hashable]) -> bool:
        return self.dim in dims and "summary" not in dims


class LabeledTree(xr.DataTree):
    """A DataTree that omits `label` from the files it writes, because a file cannot store a `LabelIndex`."""

    __slots__ = ()

    def to_netcdf(self, *args: Any, **kwargs: Any) -> Any:
        """Write the tree as `xarray.DataTree.to_netcdf` does."""
        return self._drop_label().to_netcdf(*args, **kwargs)

    def to_zarr(self, *args: Any, **kwargs: Any) -> Any:
        """Write the tree as `xarray.DataTree.to_zarr` does."""
        return self._drop_label().to_zarr(*args, **kwargs)

    def _drop_label(self) -> xr.DataTree:
        groups = {}
        for path, dataset in self.to_dict(relative=True).items():
            groups[path] = dataset.drop_vars("label") if "label" in dataset.coords else dataset
        return xr.DataTree.from_dict(groups)


def add_label_coordinate(dataset: xr.Dataset) -> xr.Dataset:
    """Add `label` as an alias coordinate of the dimension `class`, if `dataset` has that dimension."""
    if "class" not in dataset.dims:
        return dataset
    return dataset.assign_coords(label=("class", dataset["class"].values)).set_xindex("label", LabelIndex)
