"""Records where a module's own code decides something by a dynamic size.

torch's guards cannot tell. They mix in its own choices of strides, omit a branch that an earlier guard has
settled, and take every size for positive.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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


@contextmanager
def recording_branches() -> Iterator[dict[Any, str]]:
    """Fills a mapping from what each branch found to be true, to where it is."""
    branches: dict[Any, str] = {}
    evaluate = SymNode.evaluate

    def recorded(node: Any, *args: Any, **kwargs: Any) -> Any:
        result = evaluate(node, *args, **kwargs)
        if frame := _deciding_frame(sys._getframe(1)):
            asked = maybe_zero(node._expr)
            if hasattr(node, "compared"):
                relation, *operands = node.compared
                asked = relation(*(maybe_zero(operand._expr) for operand in operands))
            found = (asked if result else sympy.Not(asked)) if node.is_bool() else sympy.Eq(asked, result)
            branches.setdefault(found, f"a branch at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}")
        return result

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(SymNode, "evaluate", recorded))
        for name, relation in _RELATIONS.items():
            wrapped = _keeping_operands(getattr(SymNode, name), relation)
            patches.enter_context(mock.patch.object(SymNode, name, wrapped))
        yield branches
