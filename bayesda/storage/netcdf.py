"""Store a document in one netCDF-4 file, with a posterior for ArviZ. Checksums cover everything that `load` reads."""

import json
import os
from hashlib import sha256
from numbers import Integral, Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import h5py
import numpy as np
import xarray as xr

from bayesda.reports.to_arviz import build_posterior_tree
from bayesda.storage.custom_model_schema import RebuildError, RebuildInputs, warn_if_loading_needs_rows
from bayesda.storage.document import Document
from bayesda.storage.migrations import version1, version2, version3, version4, version5, version6, version7
from bayesda.storage.schema import SavedModel, read_model, write_model
from bayesda.utils.arrays import Array
from bayesda.utils.constants import MAX_ARVIZ_BYTES
from bayesda.utils.progress import progress_bar

FORMAT_VERSION = 8
_UPGRADES = (version2.upgrade, version3.upgrade, version4.upgrade, version5.upgrade, version6.upgrade, version7.upgrade)
_GROUP_NAME = "bayesda"
# The exceptions that h5py, json and the schema raise on a corrupt file.
_CORRUPTION_ERRORS = (OSError, RuntimeError, LookupError, TypeError, ValueError, OverflowError)


@progress_bar("Saving")
def save(path: str | os.PathLike[str], model: SavedModel) -> None:
    """Save `model` to `path` atomically, by writing a temporary file in the same directory and renaming it."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: its directory does not exist.")
    tree = build_posterior_tree(model.fit, MAX_ARVIZ_BYTES).map_over_datasets(_stringify_labels)
    tree[_GROUP_NAME] = _encode_document(write_model(model))
    # HDF5 crashes the process after a failed write, so it writes only to memory.
    content = tree.to_netcdf(engine="h5netcdf")
    with TemporaryDirectory(dir=target.parent, prefix=".bayesda-") as temporary_directory:
        temporary_path = Path(temporary_directory, "model.nc")
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            temporary_path.chmod(target.stat().st_mode)
        temporary_path.replace(target)
    warn_if_loading_needs_rows(model.fit)


@progress_bar("Loading")
def load(path: str | os.PathLike[str], rebuild_inputs: RebuildInputs | None = None) -> SavedModel:
    """Read a model of any format version up to `FORMAT_VERSION`. Only a PyMCClassifier needs `rebuild_inputs`."""
    with Path(path).expanduser().open("rb") as file:
        try:
            with h5py.File(file) as root:
                version = int(np.ravel(root[_GROUP_NAME].attrs["format_version"])[0]) if _GROUP_NAME in root else None
                if version is not None and version <= FORMAT_VERSION:
                    document = (
                        version1.upgrade(root[_GROUP_NAME]) if version == 1 else _decode_document(root[_GROUP_NAME])
                    )
                    for upgrade in _UPGRADES[max(version - 2, 0) :]:
                        document = upgrade(document)
                    return read_model(document, rebuild_inputs or RebuildInputs())
        except RebuildError as error:
            raise ValueError(str(error)) from error
        except _CORRUPTION_ERRORS as error:
            raise ValueError(f"{path} is truncated, damaged or not a netCDF file, so it cannot be loaded.") from error
    if version is None:
        raise ValueError(
            f"{path} is a netCDF file but not a saved bayesda model. For a PyMC trace, use bayesda.from_posterior."
        )
    raise ValueError(
        f"{path} has format version {version}, but this release of bayesda reads only versions up to "
        f"{FORMAT_VERSION}. Upgrade bayesda."
    )


def _stringify_labels(dataset: xr.Dataset) -> xr.Dataset:
    """Convert coordinates that netCDF cannot store to strings, for ArviZ. The document stores the exact values."""
    dataset = dataset.drop_vars("label", errors="ignore")  # its index cannot be stored: see `scoring/label_index.py`
    text_coordinates = {}
    for name, coordinate in dataset.coords.items():
        if coordinate.dtype.kind not in "biumM" and coordinate.dtype not in (np.float32, np.float64):
            printable = [str(entry).encode(errors="replace").decode().replace("\0", "") for entry in coordinate.values]
            text_coordinates[name] = (coordinate.dims, np.array(printable, object))
    return dataset.assign_coords(text_coordinates)


def _compute_checksum(array: Array) -> str:
    checksum = sha256(f"{array.dtype.str}{array.shape}".encode())
    checksum.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return checksum.hexdigest()


def _encode_document(document: Document) -> xr.Dataset:
    """Store each distinct array of `document` in one variable, and the rest as JSON that refers to those variables."""
    variables: dict[str, Any] = {}
    references: dict[int, Document] = {}

    def replace_arrays(value: Any, path: str) -> Any:
        if isinstance(value, dict):
            return {key: replace_arrays(entry, f"{path}.{key}".lstrip(".")) for key, entry in value.items()}
        if isinstance(value, list):
            return [replace_arrays(entry, f"{path}.{i}") for i, entry in enumerate(value)]
        if isinstance(value, Real) and not isinstance(value, bool):
            return int(value) if isinstance(value, Integral) else float(value)
        if not isinstance(value, np.ndarray):
            return value
        if id(value) not in references:
            variables[path] = ([f"{path}.dim{axis}" for axis in range(value.ndim)], value)
            references[id(value)] = {"variable": path, "dtype": value.dtype.str, "sha256": _compute_checksum(value)}
        return references[id(value)]

    text = json.dumps(replace_arrays(document, "")).encode()
    variables["document"] = ("document.byte", np.frombuffer(text, np.uint8))
    checksum = np.frombuffer(sha256(text).digest(), np.uint8)
    return xr.Dataset(variables, attrs={"format_version": FORMAT_VERSION, "sha256": checksum})


def _decode_document(group: h5py.Group) -> Document:
    """Invert `_encode_document`, verifying the checksums. References to one variable yield one array object."""
    text = group["document"][()].tobytes()
    if sha256(text).digest() != group.attrs["sha256"].tobytes():
        raise ValueError("The document does not match its checksum.")
    arrays: dict[str, Array] = {}

    def restore_array(entry: Document) -> Any:
        if "variable" not in entry:
            return entry
        name = entry["variable"]
        if name not in arrays:
            arrays[name] = group[name][()].astype(entry["dtype"], copy=False)
            if _compute_checksum(arrays[name]) != entry["sha256"]:
                raise ValueError(f"{name} does not match its checksum.")
        return arrays[name]

    return json.loads(text, object_hook=restore_array)
