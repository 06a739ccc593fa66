"""The process-wide settings that an export needs, which exports take turns to hold."""

import contextlib
import gc
import threading
import warnings
from collections.abc import Iterator

from ..support.torch_adapter import without_graph_dumps

# An export changes the model and a few torch functions while it runs.
ONE_AT_A_TIME = threading.RLock()


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Tracer warnings are moot, since what they warn of is followed or refused."""
    with ONE_AT_A_TIME, warnings.catch_warnings(), without_graph_dumps():
        warnings.simplefilter("ignore")
        collecting = gc.isenabled()
        gc.disable()  # an export makes many small objects and frees few
        try:
            yield
        finally:
            if collecting:
                gc.enable()
