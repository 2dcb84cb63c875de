"""The blocks of a Dask collection, and whether its graph fixes the order of their rows."""

from typing import Any

import dask.array as da
from dask.utils import key_split

# Names of the tasks that may deliver rows in an order that changes from run to run.
_UNORDERED_TASKS = {"diskshuffle", "p2pshuffle", "hashjoinp2p"}


def get_delayed_blocks(collection: Any) -> list[Any]:
    """Return the delayed row blocks of `collection`, each with all its columns.

    The graph is not optimized, so X and y share their common tasks. Optimized separately, each would run a shuffle
    again and could get a different row order.
    """
    if isinstance(collection, da.Array):
        return list(rechunk_to_full_rows(collection).to_delayed(optimize_graph=False).ravel())
    return list(collection.to_delayed(optimize_graph=False))


def rechunk_to_full_rows(array: da.Array) -> da.Array:
    """Rechunk `array` so that each block spans all its columns."""
    return array.rechunk({1: -1}) if array.ndim == 2 and array.numblocks[1] > 1 else array


def find_shuffle_tasks(collection: Any, block: Any) -> set[str]:
    """Return the names of the tasks that may have reordered the rows of `collection`.

    `block` is one of its delayed blocks. The result has each shuffle task, and each persisted frame without a sorted
    index, because persisting discards the graph that produced it.
    """
    tasks = {key[0] if isinstance(key, tuple) else key for key in block.__dask_graph__()}
    names = {name for name in tasks if key_split(name) in _UNORDERED_TASKS}
    for expression in () if isinstance(collection, da.Array) else collection.expr.walk():
        if type(expression).__name__ == "FromGraph" and not expression.known_divisions:
            names.add(expression.__dask_keys__()[0][0])
    return names


def is_shuffled(collection: Any) -> bool:
    """Return whether the row order of `collection` may differ from that of its source table."""
    return bool(find_shuffle_tasks(collection, get_delayed_blocks(collection)[0]))
