"""Run a module once and tally its work, operator by operator. Nothing is traced, so any Python will do."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from numbers import Real
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from dccbench.cost.formulas import DENSE, FORMULAS, attention_macs, elementwise_work
from dccbench.errors import InputError
from dccbench.kernels.choice import FourierFilter
from dccbench.kernels.linear import OneDnnLinear
from dccbench.kernels.mixed import MixedFilter

# How Triton, CuPy and NumPy get at a tensor's values.
_EXPORTS = {"data_ptr", "numpy", "tolist", "__array__", "__dlpack__"}


@dataclass
class ModuleWork:
    """What one module did itself, without its children."""

    macs: Counter[str] = field(default_factory=Counter)
    elementwise_ops: int = 0
    declared_macs: int | None = None
    uncounted: set[str] = field(default_factory=set)


@contextmanager
def as_counted(model: nn.Module) -> Iterator[None]:
    """Put a model in eval mode and on its plainest path, and afterwards leave it as it was."""
    with ExitStack() as undo, torch.compiler.set_stance("force_eager"):
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            # The count belongs to the architecture, whatever back end would be the fastest.
            if isinstance(module, FourierFilter | MixedFilter):
                undo.callback(setattr, module, "requested", module.requested)
                module.requested = "fft"
            elif isinstance(module, OneDnnLinear):
                undo.callback(setattr, module, "__class__", OneDnnLinear)
                module.__class__ = nn.Linear  # type: ignore[assignment]
        model.eval()
        yield


def work_by_module(model: nn.Module, *inputs: Tensor) -> dict[str, ModuleWork]:
    """Count one call. The model's own errors pass through."""
    with as_counted(model), torch.no_grad():
        unwatchable: set[type] = set()
        while True:
            watcher = _Watcher(model, unwatchable)
            try:
                return watcher.run(inputs)
            except Exception:
                # Watching may be the cause. Only what also fails unwatched is the model's fault.
                if watcher.unwatched is not None or not watcher.running:
                    raise
                unwatchable.add(type(watcher.running[-1]))


class _Watcher(TorchDispatchMode):
    def __init__(self, model: nn.Module, unwatchable: set[type]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.running: list[nn.Module] = []
        self.unwatched: nn.Module | None = None
        self._model = model
        self._unwatchable = unwatchable
        self._names = {module: name for name, module in model.named_modules()}
        self._work: dict[str, ModuleWork] = defaultdict(ModuleWork)
        self._modes = ExitStack()
        # Allocated, and written by no operator. If one is read, a kernel from outside has filled it.
        self._unwritten: WeakSet[torch.UntypedStorage] = WeakSet()
        # The last arithmetic's result if that was a product, and how much of it is still to be counted.
        self._product: Tensor | None = None
        self._product_ops = 0
        self._in_attention = False

    def run(self, inputs: Sequence[Tensor]) -> dict[str, ModuleWork]:
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave),
            self._modes,
        ):
            self._model(*inputs)
        return dict(self._work)

    @property
    def _own(self) -> ModuleWork:
        return self._work[self._names[self.running[-1]]]

    def _enter(self, module: nn.Module, _: object) -> None:
        if self.unwatched is not None or module not in self._names:
            return
        self.running.append(module)
        declared = getattr(module, "declared_macs", None)
        if declared is None and type(module) not in self._unwatchable:
            if len(self.running) == 1:
                self._watch()
            return
        self.unwatched = module
        self._modes.close()
        if declared is None:
            self._own.uncounted.add(f"all of {type(module).__name__}")
        elif isinstance(declared, Real) and 0 <= float(declared) < math.inf:
            self._own.declared_macs = (self._own.declared_macs or 0) + round(float(declared))
        else:
            raise InputError(
                f"{type(module).__name__}.declared_macs is {type(declared).__name__} {declared!r:.40}. "
                "Set it to the number of MACs for one image."
            )

    def _leave(self, module: nn.Module, *_: object) -> None:
        if module not in self.running:
            return
        # A child that raised an error which its parent caught was never left.
        while self.running.pop() is not module:
            pass
        if self.unwatched is not None and self.unwatched not in self.running:
            self.unwatched = None
            self._watch()
        if not self.running:
            self._modes.close()

    def _watch(self) -> None:
        self._modes.enter_context(self)
        self._modes.enter_context(_FunctionWatcher(self))

    def note_outside_code(self) -> None:
        self._own.uncounted.add(f"code outside PyTorch in {type(self.running[-1]).__name__}")

    def attend(self, query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Tensor:
        """Count attention as it was called. Its operators differ by device, and a GPU's pad the heads."""
        self._own.macs[DENSE] += attention_macs(query, key, value)
        self._in_attention = True
        try:
            return F.scaled_dot_product_attention(query, key, value, *more, **options)
        finally:
            self._in_attention = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if self._in_attention:
            return result
        inputs, outputs = list(_tensors(args)), list(_tensors([result]))
        name = operator.overloadpacket.__name__.removesuffix("_")
        if operator.namespace != "aten":
            self._own.uncounted.add(f"{operator.namespace}::{name}")
        else:
            self._count(operator, name, args, inputs, outputs)
        if not operator.is_view:
            self._follow_memory(name, inputs, outputs)
        return result

    def _count(
        self, operator: Any, name: str, args: Any, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        work, operations = self._own, 0
        takes_product = bool(inputs and outputs) and inputs[0] is self._product
        if takes_product and name in ("sum", "mean"):
            work.macs[DENSE] += self._product_ops * (2 if inputs[0].is_complex() else 1)
            work.elementwise_ops -= self._product_ops
        elif name in FORMULAS and (counted := FORMULAS[name](args, outputs[0])):
            kind, macs = counted
            work.macs[kind] += round(macs)
        elif (light := elementwise_work(operator, name, args, inputs, outputs)) is None:
            work.uncounted.add(name.lstrip("_"))
        elif light:
            operations = light
            work.elementwise_ops += light
        else:
            self._product = outputs[0] if takes_product else self._product
            return
        # A sum of squares is a norm, and a product with one number is a scale.
        is_product = name == "mul" and len({id(each) for each in inputs if each.numel() > 1}) == 2
        self._product, self._product_ops = outputs[0] if is_product else None, operations

    def _follow_memory(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if "empty" in name:
            self._unwritten |= _storages(outputs)
        elif self._unwritten:
            self._unwritten -= _storages(outputs)
            if not self._unwritten.isdisjoint(read := _storages(inputs)):
                self._unwritten -= read
                self.note_outside_code()


class _FunctionWatcher(TorchFunctionMode):
    """Being a mode, this also keeps nn.MultiheadAttention off its fast path, which is one opaque operator."""

    def __init__(self, watcher: _Watcher) -> None:
        super().__init__()
        self._watcher = watcher

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention:
            return self._watcher.attend(*args, **kwargs or {})
        if function is F.multi_head_attention_forward:
            kwargs = kwargs | {"need_weights": True}  # so it uses plain products, on every device
        if getattr(function, "__name__", "") in _EXPORTS and (
            args[0].is_floating_point() or args[0].is_complex()
        ):
            self._watcher.note_outside_code()
        return function(*args, **kwargs or {})


def _tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _storages(tensors: Sequence[Tensor]) -> set[torch.UntypedStorage]:
    return {each.untyped_storage() for each in tensors if each.layout == torch.strided and each.numel()}
