"""Tensors that compute on the CPU and behave as if they were on an accelerator.

A tensor's storage carries a device tag. `DeviceMode` answers `.device` from it, turns `.to()` and `device=` into tagged
copies, tags results, and raises as the device would: for mixed devices, for `.numpy()`, and on MPS for float64. It
applies CUDA's autocast lists, copied by hand, and counts in `HOST_READS` whatever would make the host wait. There is no
tensor subclass, so `type(weight) is nn.Parameter` holds and the fast paths stay on. Backward formulas in C++ and other
threads are not checked.
"""

import sys
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

CPU = torch.device("cpu")
HOST_READS = Counter()  # by the line that caused them

_AUTOCAST_TO_HALF = {"linear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "addmm", "baddbmm", "einsum"}
_AUTOCAST_TO_HALF |= {"scaled_dot_product_attention"}
_AUTOCAST_TO_FLOAT32 = {"layer_norm", "softmax", "log_softmax", "sum", "cumsum", "exp", "log", "pow", "__pow__", "norm"}
_AUTOCAST_TO_FLOAT32 |= {"__rpow__", "rsqrt", "reciprocal", "logsumexp", "cross_entropy", "nll_loss", "mse_loss"}
_AUTOCAST_TO_FLOAT32 |= {"binary_cross_entropy_with_logits", "normalize", "softplus"}
_AUTOCAST_TO_WIDEST = {"addcmul", "addcdiv", "dot", "scatter_add", "index_put"}
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "masked_select"}
_READS |= {"equal"}
_MAY_MIX_DEVICES = {"copy_", "_foreach_copy_", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}
_MAY_MIX_DEVICES |= {"reshape_as", "__set__"}

_unsimulated = torch._C.DisableTorchFunction


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def device_of(tensor):
    """The simulated device, or None for the host."""
    with _unsimulated():
        return None if tensor.is_sparse or tensor.is_meta else getattr(tensor.untyped_storage(), "simulated", None)


def _tag(tree, device):
    with _unsimulated():
        for tensor in _tensors(tree):
            if not tensor.is_sparse:
                tensor.untyped_storage().simulated = device
            if device is not None and device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
    return tree


def note_host_read(what):
    frame = sys._getframe()
    while frame.f_back and any(part in frame.f_code.co_filename for part in ("simulated_", "/torch/")):
        frame = frame.f_back
    HOST_READS[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} {what}"] += 1


class DeviceMode(TorchFunctionMode):
    def __init__(self, device_type):
        super().__init__()
        self.type, self.index = device_type, 0

    def resolve(self, device):
        """The simulated device with its index, or None for any other device."""
        device = torch.device(self.type, device) if isinstance(device, int) else torch.device(device)
        if device.type != self.type:
            return None
        return torch.device(self.type, self.index if device.index is None else device.index)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return self._attribute(function, args)
        if name in ("backward", "grad") and getattr(function, "__module__", "").startswith("torch"):
            with self:  # checkpointed layers run again in there
                result = torch.overrides.redispatch_function(function, types, args, kwargs)
            return _tag(result, device_of(tree_leaves(args)[0]))
        if function is torch.device or name == "_parse_to":
            return function(*args, **kwargs)
        if function is Tensor.to:
            return self._to(args, kwargs)
        if function is Tensor.type_as:
            return self._move(args[0], device_of(args[1]) or CPU, args[1].dtype)
        if function in (Tensor.cpu, Tensor.cuda):
            return self._move(args[0], torch.device(name))
        if kwargs.get("device") is not None:
            return self._create(function, name, args, kwargs)
        return self._operate(function, name, args, kwargs)

    def _attribute(self, getter, args):
        value, name, device = getter(*args), getattr(getter.__self__, "__name__", ""), device_of(args[0])
        if device is None:
            return value
        if name in ("grad", "_grad"):
            return _tag(value, device)
        return {"device": device, "is_cpu": False, f"is_{device.type}": True}.get(name, value)

    def _to(self, args, kwargs):
        copy = kwargs.pop("copy", False)
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args[1:], **kwargs)
        if len(args) > 1 and isinstance(args[1], Tensor):
            device = device_of(args[1]) or device
        return self._move(args[0], device, dtype, non_blocking, copy)

    def _move(self, tensor, device, dtype=None, non_blocking=False, copy=False):
        source = device_of(tensor)
        target = source if device is None else self.resolve(device)
        with _unsimulated():
            if device is not None and device.type == "meta":
                return tensor.to(device, dtype)
            place = tensor.device if device is None else CPU
            moved = tensor.to(place, dtype or tensor.dtype, copy=copy or source != target)
        if source != target and not non_blocking:
            note_host_read(f"copy to {(target or CPU).type}")
        return moved if moved is tensor else _tag(moved, target)

    def _create(self, function, name, args, kwargs):
        if name == "as_tensor" and isinstance(args[0], Tensor):
            return self._move(args[0], torch.device(kwargs["device"]), kwargs.get("dtype"))
        if (device := self.resolve(kwargs["device"])) is None:
            return function(*args, **kwargs)
        if name in ("tensor", "as_tensor"):
            note_host_read(f"copy to {device.type}")
        created = function(*args, **{**kwargs, "device": CPU})
        return _tag(created.clone() if name == "as_tensor" else created, device)

    def _operate(self, function, name, args, kwargs):
        tensors = _tensors((args, kwargs))
        places = [device_of(tensor) for tensor in tensors]
        if (device := next((place for place in places if place is not None), None)) is None:
            return function(*args, **kwargs)
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(f"can't convert {device} device type tensor to numpy. Use Tensor.cpu() first.")
        if name in ("__getitem__", "__setitem__"):
            device = places[0]
            _check_indices(_tensors(args[1]), device)
        elif name not in _MAY_MIX_DEVICES:
            _check_one_device(name, tensors, places, device)
        if name in _READS:
            note_host_read(name)
        if torch.is_autocast_enabled(self.type) and not kwargs.get("dtype"):
            args, kwargs = self._autocast(name, tensors, (args, kwargs))
        result = function(*args, **kwargs)
        if name not in _MAY_MIX_DEVICES:
            _tag([new for new in _tensors(result) if not any(new is given for given in tensors)], device)
        return result

    def _autocast(self, name, tensors, arguments):
        widens = name in _AUTOCAST_TO_WIDEST and any(tensor.dtype == torch.float32 for tensor in tensors)
        if not (name in _AUTOCAST_TO_HALF or name in _AUTOCAST_TO_FLOAT32 or widens):
            return arguments
        dtype = torch.get_autocast_dtype(self.type) if name in _AUTOCAST_TO_HALF else torch.float32

        def cast(x):
            return x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64 else x

        return tree_map(cast, arguments)


def _check_indices(indices, device):
    """Indices may stay on the host."""
    if device is None and any(device_of(index) and index.ndim for index in indices):
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    if any(index.dtype == torch.bool for index in indices):
        note_host_read("boolean index")


def _check_one_device(name, tensors, places, device):
    """A scalar may stay on the host."""
    strays = [
        place
        for tensor, place in zip(tensors, places, strict=True)
        if place != device and (tensor.ndim or place is not None) and not tensor.is_meta
    ]
    writes_to_host = name.endswith("_") and not name.endswith("__") and places[0] is None
    in_backward = torch._C._current_graph_task_id() != -1  # where C++ makes gradients without a tag
    if (strays or writes_to_host) and not in_backward:
        other = (strays or [None])[0] or CPU
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {device} and {other}")
