"""A device that computes on the CPU, but keeps its tensors apart as a GPU does.

It refuses operations that mix devices, and counts what comes back to the host. Importing this
registers the device with torch for good, so it belongs in a process of its own.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
torch.pretend.get_amp_supported_dtype = lambda: [torch.bfloat16]
DEVICE = torch.device("pretend:0")
aten = torch.ops.aten
MAY_MIX = (aten.copy_, aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_)
WAITS = (aten._local_scalar_dense, aten.equal, aten.nonzero, aten._unique2)
fetched = []  # the bytes that came back, each time that the host had to wait


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, values.shape, **layout, dtype=values.dtype, device=DEVICE
        )
        self.values_ = values
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        duplicate = OnDevice(self.values_.clone()).requires_grad_(self.requires_grad)
        duplicate._is_param = isinstance(self, torch.nn.Parameter)
        return memo.setdefault(id(self), duplicate)

    def __format__(self, style):
        return format(self.cpu(), style)

    def data_ptr(self):
        return self.values_.data_ptr()


# `torch.tensor(values, device=...)` passes the mode below by, and calls these.
_library = torch.library.Library("aten", "IMPL")
_library.impl(
    "empty_strided",
    lambda shape, strides, dtype, **_: OnDevice(torch.empty_strided(shape, strides, dtype=dtype)),
    "PrivateUse1",
)
_library.impl("_copy_from", lambda source, goal, *_: goal.values_.copy_(source), "PrivateUse1")


class Pretending(TorchDispatchMode):
    """Within this context, tensors can be made on the device and moved to it."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})


def dispatch(function, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    is_there = any(isinstance(x, OnDevice) for x in tensors)
    goes_there = kwargs["device"].type == DEVICE.type if kwargs.get("device") else is_there
    if not (is_there or goes_there):
        return function(*args, **kwargs)
    family = function.overloadpacket
    if is_there and family not in MAY_MIX and any(x.is_cpu and x.ndim for x in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device in {function}")
    if family is aten.index and args[0].is_cpu:
        raise RuntimeError("The indices must be on the CPU or on the tensor's device")

    on_cpu = kwargs | {"device": torch.device("cpu")} if kwargs.get("device") else kwargs
    plain_args, plain_kwargs = tree_map_only(OnDevice, lambda x: x.values_, (args, on_cpu))
    result = function(*plain_args, **plain_kwargs)
    if not goes_there or family is aten.copy_ and args[0].is_cpu:
        fetched.append(result.nbytes)
        return result
    if family in WAITS:
        fetched.append(0)
    result = tree_map_only(torch.Tensor, OnDevice, result)
    return return_and_correct_aliasing(function, args, kwargs, result) if is_there else result
