"""Context managers that scope environment variables to a block."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def preserve_environment(*names: str) -> Iterator[None]:
    """Restore the environment variables `names` when the block ends, even if a library changed them."""
    previous_values = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def override_environment(variables: dict[str, str]) -> Iterator[None]:
    """Set the environment `variables` until the block ends."""
    with preserve_environment(*variables):
        os.environ.update(variables)
        yield
