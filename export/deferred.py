"""Tensors whose values are computed when they are used, so that a model need not fit in memory."""

import ctypes
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

aten = torch.ops.aten

_READ_NO_VALUES = {aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full}
_MOST_KEPT = 2  # a layer's experts are two tensors, which are read in turn, an expert at a time
_TRIM_BYTES = 2**24

# glibc keeps freed memory that lies between small blocks in use, which adds up over a model's layers.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)


class _Values:
    """What a deferred tensor shares with its views. The last few that were used stay in memory."""

    _recent: ClassVar[deque[weakref.ref["_Values"]]] = deque()
    _bytes_since_trim: ClassVar[int] = 0

    def __init__(self, compute: Callable[[], Tensor], origin: object) -> None:
        self._compute, self.origin = compute, origin
        self._kept: Tensor | None = None

    def get(self, keep: bool) -> Tensor:
        if (values := self._kept) is not None:
            return values
        if keep:
            self._recent.append(weakref.ref(self))
            if len(self._recent) > _MOST_KEPT and (oldest := self._recent.popleft()()):
                oldest._kept = None
        with torch.no_grad():
            values = self._compute().contiguous()
        self._kept = values if keep else None
        _Values._bytes_since_trim += values.nbytes * values.is_cpu
        if _Values._bytes_since_trim > _TRIM_BYTES:
            _Values._bytes_since_trim = 0
            _trim_heap(0)
        return values


class DeferredTensor(Tensor):
    """A read-only tensor that holds no values. Its views are deferred too; other ops give plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    deferred_ops: ClassVar[Collection[Any]] = ()  # beside views
    _shared: _Values
    _layout: Tensor  # on the meta device

    @staticmethod
    def __new__(cls: type[Any], values: _Values, layout: Tensor, device: torch.device | str) -> Any:
        device = torch.device(device)
        with torch.inference_mode(False):  # in which it could be no view of a tensor from outside that mode
            self = Tensor._make_wrapper_subclass(
                cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=device
            )
        self._shared, self._layout = values, layout
        return self

    @classmethod
    def of(
        cls,
        compute: Callable[[], Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: Any = "cpu",
        origin: object = None,
    ) -> Self:
        return cls(_Values(compute, origin), torch.empty(shape, dtype=dtype, device="meta"), device)

    @classmethod
    def alias_of(cls, x: Tensor) -> Self:
        """The same deferred tensor, as one of this class."""
        assert isinstance(x, DeferredTensor)
        return cls(x._shared, x._layout, x.device)

    @property
    def origin(self) -> object:
        """What the whole tensor, of which this may be a view, says that it is computed from."""
        return self._shared.origin

    def read(self, keep: bool = False) -> Tensor:
        """The values, which others may share: do not write to them."""
        whole = self._shared.get(keep)
        return whole.as_strided(self.shape, self.stride(), whole.storage_offset() + self.storage_offset())

    def data_ptr(self) -> int:
        """No address, but as good as one to tell weights apart, and to find tied ones."""
        return id(self._shared) << 64 | int(self.storage_offset())

    def numpy(self, *, force: bool = False) -> Any:
        return self.read().numpy(force=force)

    def tolist(self) -> Any:
        return self.read().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype}, {self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        values = self.read().clone()
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if op.is_view and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # of an op that may copy, such as `to`, which comes here whole in inference mode
        if op.is_view and op is not aten.view.dtype and isinstance(first, cls):
            layouts = op(first._layout, *args[1:], **kwargs)
            return pytree.tree_map(lambda layout: cls(first._shared, layout, first.device), layouts)
        if op.overloadpacket in _READ_NO_VALUES:
            return op(torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **kwargs)
        if op._schema.is_mutable and isinstance(kwargs.get("out", first), DeferredTensor):
            raise RuntimeError(f"{op} cannot write to {first!r}, a weight that is read from its checkpoint")

        def run(function: Callable[[Any], Tensor], **changes: Any) -> Any:
            given, named = pytree.tree_map_only(Tensor, function, (args, kwargs))
            return op(*given, **named | changes)

        if op.overloadpacket in cls.deferred_ops and str(kwargs.get("device", "cpu")) == "cpu":
            elsewhere = {"device": torch.device("meta")} if "device" in kwargs else {}
            layout = run(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), **elsewhere)
            return cls.of(lambda: run(values_of), layout.shape, layout.dtype)
        return run(lambda x: values_of(x, keep=True))


def values_of(x: Tensor, keep: bool = False) -> Tensor:
    return x.read(keep) if isinstance(x, DeferredTensor) else x


def is_small(name: str, x: Tensor) -> bool:
    """Norms and biases are not worth deferring."""
    return x.ndim < 2 or name.endswith("bias")


def converted(x: Tensor, device: torch.device | str, dtype: torch.dtype) -> Tensor:
    """`x.to(device, dtype)`, deferred."""
    x, device = x.detach(), torch.empty(0, device=device).device  # with its index
    if (x.device, x.dtype) == (device, dtype):
        return x
    return DeferredTensor.of(lambda: values_of(x).to(device).to(dtype), x.shape, dtype, device)


def replace_tensors(model: nn.Module, change: Callable[[str, Tensor], Tensor]) -> None:
    """Each parameter and buffer, by its name in its module. Tied ones stay tied, and none is written to."""
    changed: dict[Tensor, Any] = {}
    for module in model.modules():
        for held in (module._parameters, module._buffers):
            for name, x in held.items():
                if x is not None and x not in changed:
                    new = change(name, x)
                    is_new_parameter = new is not x and held is module._parameters
                    changed[x] = nn.Parameter(new.detach(), requires_grad=False) if is_new_parameter else new
                held[name] = None if x is None else changed[x]
