"""Build and compile PyTensor graphs in double precision, whatever the user's `floatX`."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def use_float64() -> Iterator[None]:
    """Set `floatX` to float64, as a context manager or a decorator. Under float32, `pm.Data` would round the rows."""
    import pytensor

    with pytensor.config.change_flags(floatX="float64"):
        yield


def validate_float64() -> None:
    """Raise ValueError unless `floatX` is float64. PyMC cannot sample a float64 model under any other setting."""
    import pytensor

    if pytensor.config.floatX != "float64":
        raise ValueError(
            f"to_pymc returns a float64 model, but pytensor.config.floatX is {pytensor.config.floatX!r}. Build and use "
            "the model inside `with pytensor.config.change_flags(floatX='float64'):`."
        )
