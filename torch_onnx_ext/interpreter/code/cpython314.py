"""How each opcode of CPython 3.14 is lowered."""

import dis
import opcode
from types import CodeType

from ..values import NULL
from .instructions import (
    BRANCH,
    CONST,
    COPY,
    JUMP,
    LOAD,
    MAKE_GENERATOR,
    ON_STOP,
    POP,
    RAISE,
    RETURN,
    SPREAD,
    STORE,
    SWAP,
    YIELD,
    Instruction,
    Lowering,
    apply,
    emit,
)

_BINARY = "add and floordiv lshift matmul mul mod or pow rshift sub truediv xor".split()
_COMPARISONS = "lt le eq ne gt ge".split()
_INTRINSICS = {
    "INTRINSIC_STOPITERATION_ERROR": apply("wrap_stop_iteration", 1),
    "INTRINSIC_UNARY_POSITIVE": apply("apply_unary", 1, "pos"),
    "INTRINSIC_LIST_TO_TUPLE": apply("call_builtin", 1, tuple),
}
DISCARD, PUSH_NULL = emit(POP), emit(CONST, NULL)


def _lower_binary(code: CodeType, argument: int, target: int) -> list[Instruction]:
    if argument == 2 * len(_BINARY):
        return apply("load_item", 2)
    return apply("apply_binary", 2, _BINARY[argument % len(_BINARY)], argument >= len(_BINARY))


def _lower_intrinsic(code: CodeType, argument: int, target: int) -> list[Instruction]:
    name = dis._intrinsic_1_descs[argument]  # type: ignore[attr-defined]
    return _INTRINSICS.get(name) or apply("reject_opcode", 1, name)


def _lower_raise(code: CodeType, argument: int, target: int) -> list[Instruction]:
    return apply("prepare_exception", argument) + emit(RAISE, not argument)


def _add_to_container(operation: str, count: int = 1) -> Lowering:
    return lambda _, depth, __: emit(COPY, depth + count) + apply(operation, count + 1) + DISCARD


def _load_checked(variable: int) -> list[Instruction]:
    return emit(LOAD, variable) + apply("require_bound", 1)


def _build(operation: str, width: int = 1) -> Lowering:
    return lambda _, count, __: apply(operation, count * width)


def _use_name(operation: str, count: int, *rest: list[Instruction]) -> Lowering:
    return lambda code, index, _: apply(operation, count, code.co_names[index]) + sum(rest, [])


_PLAIN: dict[str, list[Instruction]] = {
    **dict.fromkeys(("NOP", "RESUME", "NOT_TAKEN", "COPY_FREE_VARS"), []),
    **dict.fromkeys(("POP_TOP", "END_FOR", "POP_ITER"), DISCARD),
    "PUSH_NULL": PUSH_NULL,
    "RETURN_VALUE": emit(RETURN),
    "RETURN_GENERATOR": emit(MAKE_GENERATOR) + apply("raise_if_thrown", 2),
    "YIELD_VALUE": emit(YIELD) + apply("raise_if_thrown", 2),
    "RERAISE": emit(RAISE, True),
    "TO_BOOL": apply("convert_to_bool", 1),
    "UNARY_NOT": apply("negate_bool", 1),
    "UNARY_NEGATIVE": apply("apply_unary", 1, "neg"),
    "UNARY_INVERT": apply("apply_unary", 1, "invert"),
    "BINARY_SLICE": apply("build_slice", 2) + apply("load_item", 2),
    "STORE_SLICE": apply("build_slice", 2) + apply("store_item", 3) + DISCARD,
    "STORE_SUBSCR": apply("store_item", 3) + DISCARD,
    "DELETE_SUBSCR": apply("delete_item", 2) + DISCARD,
    "GET_ITER": apply("get_iterator", 1),
    "GET_YIELD_FROM_ITER": apply("get_iterator", 1),
    "END_SEND": apply("get_stop_value", 2),
    "CLEANUP_THROW": emit(COPY, 3) + apply("delegate_throw", 3),
    "GET_LEN": emit(COPY, 1) + apply("call_builtin", 1, len),
    "FORMAT_SIMPLE": apply("format_value", 1, ""),
    "FORMAT_WITH_SPEC": apply("format_value", 2),
    "MAKE_FUNCTION": apply("make_function", 1),
    "CALL_FUNCTION_EX": apply("call_unpacked", 4),
    "PUSH_EXC_INFO": emit(COPY, 1) + apply("swap_handled", 1) + emit(SWAP, 2),
    "POP_EXCEPT": apply("swap_handled", 1) + DISCARD,
    "CHECK_EXC_MATCH": emit(COPY, 2) + apply("match_exception", 2),
    "WITH_EXCEPT_START": emit(COPY, 5) + emit(COPY, 2) + apply("call_exit", 2),
    "LOAD_BUILD_CLASS": emit(CONST, __build_class__),
    "MATCH_MAPPING": emit(COPY, 1) + apply("match_flag", 1, 1 << 6),
    "MATCH_SEQUENCE": emit(COPY, 1) + apply("match_flag", 1, 1 << 5),
    "MATCH_KEYS": emit(COPY, 2) + emit(COPY, 2) + apply("match_keys", 2),
}

LOWERINGS: dict[str, Lowering] = {
    **{name: (lambda *_, fixed=fixed: fixed) for name, fixed in _PLAIN.items()},  # type: ignore[misc]
    **dict.fromkeys(("LOAD_FAST", "LOAD_FAST_BORROW"), lambda _, n, __: emit(LOAD, n)),
    **dict.fromkeys(
        ("LOAD_FAST_LOAD_FAST", "LOAD_FAST_BORROW_LOAD_FAST_BORROW"),
        lambda _, n, __: emit(LOAD, n >> 4) + emit(LOAD, n & 15),
    ),
    **dict.fromkeys(
        ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
        lambda _, __, target: emit(JUMP, target),
    ),
    "LOAD_FAST_CHECK": lambda _, n, __: _load_checked(n),
    "LOAD_FAST_AND_CLEAR": lambda _, n, __: emit(LOAD, n) + PUSH_NULL + emit(STORE, n),
    "STORE_FAST": lambda _, n, __: emit(STORE, n),
    "STORE_FAST_LOAD_FAST": lambda _, n, __: emit(STORE, n >> 4) + emit(LOAD, n & 15),
    "STORE_FAST_STORE_FAST": lambda _, n, __: emit(STORE, n >> 4) + emit(STORE, n & 15),
    "DELETE_FAST": lambda _, n, __: _load_checked(n) + DISCARD + PUSH_NULL + emit(STORE, n),
    "MAKE_CELL": lambda _, n, __: emit(LOAD, n) + apply("make_cell", 1) + emit(STORE, n),
    "LOAD_DEREF": lambda _, n, __: emit(LOAD, n) + apply("load_cell", 1),
    "STORE_DEREF": lambda _, n, __: emit(LOAD, n) + apply("store_cell", 2) + DISCARD,
    "DELETE_DEREF": lambda _, n, __: PUSH_NULL + emit(LOAD, n) + apply("store_cell", 2) + DISCARD,
    "LOAD_CONST": lambda code, n, _: emit(CONST, code.co_consts[n]),
    "LOAD_SMALL_INT": lambda _, n, __: emit(CONST, n),
    "LOAD_COMMON_CONSTANT": lambda _, n, __: emit(CONST, opcode._common_constants[n]),  # type: ignore[attr-defined]
    "LOAD_GLOBAL": lambda code, n, _: (
        apply("load_global", 0, code.co_names[n >> 1]) + PUSH_NULL * (n & 1)
    ),
    "STORE_GLOBAL": _use_name("store_global", 1, DISCARD),
    "DELETE_GLOBAL": lambda code, n, _: apply("store_global", 0, NULL, code.co_names[n]) + DISCARD,
    "LOAD_ATTR": lambda code, n, _: (
        apply("load_attribute", 1, code.co_names[n >> 1]) + PUSH_NULL * (n & 1)
    ),
    "LOAD_SUPER_ATTR": lambda code, n, _: (
        apply("load_super_attribute", 3, code.co_names[n >> 2]) + PUSH_NULL * (n & 1)
    ),
    "LOAD_SPECIAL": lambda _, n, __: (
        apply("load_special", 1, opcode._special_method_names[n]) + PUSH_NULL  # type: ignore[attr-defined]
    ),
    "STORE_ATTR": _use_name("store_attribute", 2, DISCARD),
    "DELETE_ATTR": _use_name("delete_attribute", 1, DISCARD),
    "IMPORT_NAME": _use_name("import_module", 2),
    "IMPORT_FROM": lambda code, n, _: emit(COPY, 1) + apply("import_from", 1, code.co_names[n]),
    "COPY": lambda _, n, __: emit(COPY, n),
    "SWAP": lambda _, n, __: emit(SWAP, n),
    "BINARY_OP": _lower_binary,
    "COMPARE_OP": lambda _, n, __: (
        apply("apply_binary", 2, _COMPARISONS[n >> 5], False)
        + apply("convert_to_bool", 1) * bool(n & 16)
    ),
    "IS_OP": lambda _, n, __: apply("test_identity", 2) + apply("negate_bool", 1) * n,
    "CONTAINS_OP": lambda _, n, __: (
        apply("test_membership", 2) + apply("negate_bool" if n else "convert_to_bool", 1)
    ),
    "POP_JUMP_IF_TRUE": lambda _, __, target: emit(BRANCH, target, True),
    "POP_JUMP_IF_FALSE": lambda _, __, target: emit(BRANCH, target, False),
    "POP_JUMP_IF_NONE": lambda _, __, to: apply("test_identity", 1, None) + emit(BRANCH, to, True),
    "POP_JUMP_IF_NOT_NONE": lambda _, __, target: (
        apply("test_identity", 1, None) + emit(BRANCH, target, False)
    ),
    "FOR_ITER": lambda _, __, to: emit(COPY, 1) + emit(ON_STOP, to) + apply("advance_iterator", 1),
    "SEND": lambda _, __, target: emit(COPY, 2) + emit(ON_STOP, target) + apply("send_value", 2),
    "BUILD_TUPLE": _build("build_tuple"),
    "BUILD_LIST": _build("build_list"),
    "BUILD_SET": _build("build_set"),
    "BUILD_MAP": _build("build_dict", 2),
    "BUILD_SLICE": _build("build_slice"),
    "BUILD_STRING": _build("build_string"),
    "LIST_APPEND": _add_to_container("append_to_list"),
    "LIST_EXTEND": _add_to_container("extend_list"),
    "SET_ADD": _add_to_container("add_to_set"),
    "SET_UPDATE": _add_to_container("update_set"),
    "MAP_ADD": _add_to_container("add_to_dict", 2),
    "DICT_UPDATE": _add_to_container("update_dict"),
    "DICT_MERGE": _add_to_container("merge_keywords"),
    "UNPACK_SEQUENCE": lambda _, n, __: apply("unpack_sequence", 1, n, None) + emit(SPREAD),
    "UNPACK_EX": lambda _, n, __: apply("unpack_sequence", 1, n & 255, n >> 8) + emit(SPREAD),
    "CONVERT_VALUE": lambda _, n, __: apply("call_builtin", 1, (str, repr, ascii)[n - 1]),
    "SET_FUNCTION_ATTRIBUTE": lambda _, n, __: apply("set_function_attribute", 2, n),
    "CALL": lambda _, n, __: apply("call_positional", n + 2),
    "CALL_KW": lambda _, n, __: apply("call_with_keywords", n + 3),
    "CALL_INTRINSIC_1": _lower_intrinsic,
    "RAISE_VARARGS": _lower_raise,
    "MATCH_CLASS": lambda _, n, __: apply("match_class", 3, n),
}
