"""Records where a module's own code decides something by a dynamic size.

torch's guards cannot tell. They mix in its own choices of strides, omit a branch that an earlier guard has
settled, and take every size for positive.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

import sympy
from torch.fx.experimental.sym_node import SymNode

_RELATIONS = {"eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le, "gt": sympy.Gt, "ge": sympy.Ge}
# Both sides of their branches on a size of 1 compute the same: transformers drops the causal flag for a lone
# query, and expands positions only for a larger batch. torch's guards still hold their other branches.
_HARMLESS = ("torch.", "ortops.", "transformers.integrations.sdpa_attention", "transformers.masking_utils")
_BY_STRIDES = ("linear", "contiguous", "scaled_dot_product_attention")


def maybe_zero(expression: Any) -> Any:
    """With each size as a symbol that may be 0."""
    symbols = expression.free_symbols
    return expression.xreplace({s: sympy.Symbol(s.name, integer=True, nonnegative=True) for s in symbols})


def _deciding_frame(frame: FrameType | None) -> FrameType | None:
    """The code that made a Python value of a symbolic one, unless it is known to be harmless."""
    in_python = False  # torch's C++ asks the node directly
    while frame and (module := frame.f_globals.get("__name__")) in ("torch", SymNode.__module__):
        in_python, frame = in_python or module == "torch", frame.f_back
    return frame if frame and in_python and not str(module).startswith(_HARMLESS) else None


def _keeping_operands(compare: Callable[..., Any], relation: Any) -> Callable[..., Any]:
    def wrapped(left: Any, right: Any) -> Any:
        result = compare(left, right)
        result.compared = relation, left, right
        return result

    return wrapped


def _only_chooses_strides(frame: FrameType | None) -> bool:
    """Whether the running op asks about sizes only to choose a kernel, or between a view and a copy."""
    while frame and frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    return bool(
        frame and getattr(frame.f_locals.get("func"), "__name__", "").partition(".")[0] in _BY_STRIDES
    )


def _note(branches: dict[Any, str], node: Any, result: Any, frame: FrameType) -> None:
    asked, operands = maybe_zero(node._expr), []
    if hasattr(node, "compared"):
        relation, *operands = node.compared
        asked = relation(*(maybe_zero(operand._expr) for operand in operands))
    found = (asked if result else sympy.Not(asked)) if node.is_bool() else sympy.Eq(asked, result)
    symbols = (symbol for part in (node, *operands) for symbol in maybe_zero(part._expr).free_symbols)
    for key in (found, *symbols):
        branches.setdefault(key, f"a branch at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}")


@contextmanager
def recording_branches() -> Iterator[dict[Any, str]]:
    """Fills a mapping from what each branch found to be true, and each symbol that it read, to its place."""
    branches: dict[Any, str] = {}
    evaluate = SymNode.evaluate

    def recorded(node: Any, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        frame = _deciding_frame(caller)
        with (
            node.shape_env.suppress_guards() if not frame and _only_chooses_strides(caller) else nullcontext()
        ):
            result = evaluate(node, *args, **kwargs)
        if frame:
            _note(branches, node, result, frame)
        return result

    # torch finds an `assert` on a tensor's value by the caller's frame, so no frame of ours may come between.
    chosen = property(lambda node: functools.partial(recorded if node.has_hint() else evaluate, node))
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(SymNode, "evaluate", chosen))
        for name, relation in _RELATIONS.items():
            wrapped = _keeping_operands(getattr(SymNode, name), relation)
            patches.enter_context(mock.patch.object(SymNode, name, wrapped))
        yield branches
