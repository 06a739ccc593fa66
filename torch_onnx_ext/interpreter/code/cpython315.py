"""What CPython 3.15 changes: an iterator takes two stack slots, and imports can be lazy."""

from . import cpython314
from .cpython314 import DISCARD, PUSH_NULL
from .instructions import COPY, ON_STOP, SWAP, Lowering, apply, emit

LOWERINGS: dict[str, Lowering] = cpython314.LOWERINGS | {
    "GET_ITER": lambda *_: apply("get_iterator", 1) + PUSH_NULL,
    "POP_ITER": lambda *_: DISCARD * 2,
    "FOR_ITER": lambda _, __, to: emit(COPY, 2) + emit(ON_STOP, to) + apply("advance_iterator", 1),
    "SEND": lambda _, __, target: emit(COPY, 3) + emit(ON_STOP, target) + apply("send_value", 2),
    "END_SEND": lambda *_: emit(SWAP, 2) + DISCARD + apply("get_stop_value", 2),
    "CLEANUP_THROW": lambda *_: emit(COPY, 4) + apply("delegate_throw", 3),
    "IMPORT_NAME": lambda code, n, _: apply("import_module", 2, code.co_names[n >> 2]),
}
