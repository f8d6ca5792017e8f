"""Host memory that is pinned piece by piece, at addresses that never change, and that kernels can read."""

import ctypes
import functools
import mmap
import weakref

import torch
from torch import Tensor

CAN_USE_HOST_POINTER = 91  # CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
PORTABLE_AND_MAPPED = 3  # flags of cudaHostRegister

_to_unpin: list[tuple[torch.device, Tensor, list[int]]] = []


class PinnedMemory:
    """Only the part that has been pinned takes any of the host's memory. One copy may not span two calls of `pin`."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.device = device
        self.bytes = torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=torch.uint8)
        self.pinned = 0
        self._addresses: list[int] = []
        if device.type == "cuda":
            weakref.finalize(self, _unpin, device, self.bytes, self._addresses).atexit = False

    def pin(self, end: int) -> None:
        """Up to this byte, which is the first of a page of the operating system's."""
        if end <= self.pinned:
            return
        if self.device.type == "cuda":
            _unpin_waiting()
            address = self.bytes.data_ptr() + self.pinned
            with torch.cuda.device(self.device):
                status = torch.cuda.cudart().cudaHostRegister(address, end - self.pinned, PORTABLE_AND_MAPPED)
            if int(status):
                _forget_error(self.device)
                raise MemoryError(f"the host cannot pin {end - self.pinned:,} more bytes for keys and values: {status}")
            self._addresses.append(address)
        self.pinned = end

    def mapped(self) -> Tensor:
        """The pinned part as a tensor of the device, which must pass `can_map`."""
        if self.device.type != "cuda":
            return self.bytes[: self.pinned]
        return torch.as_tensor(_Mapping(self), device=self.device)


class _Mapping:
    def __init__(self, memory: PinnedMemory) -> None:
        self.memory = memory  # torch holds this object for as long as the tensor lives
        data = (memory.bytes.data_ptr(), False)
        self.__cuda_array_interface__ = {"shape": (memory.pinned,), "typestr": "|u1", "data": data, "version": 2}


@functools.cache
def can_map(device: torch.device) -> bool:
    """Whether the device's kernels find pinned memory at the host's own addresses."""
    if device.type != "cuda" or torch.version.hip:
        return device.type == "cpu"
    cuda = ctypes.CDLL("libcuda.so.1")
    handle = ctypes.c_int()
    answer = ctypes.c_int()
    cuda.cuDeviceGet(ctypes.byref(handle), device.index)
    cuda.cuDeviceGetAttribute(ctypes.byref(answer), CAN_USE_HOST_POINTER, handle)
    return bool(answer.value)


def _forget_error(device: torch.device) -> None:
    """CUDA keeps an error until it is read, and torch reads it after each launch."""
    try:
        torch.ones(1, device=device)
    except RuntimeError:
        return


def _unpin(device: torch.device, memory: Tensor, addresses: list[int]) -> None:
    """Python may collect an object in the middle of a graph's capture, where nothing may wait for the device."""
    _to_unpin.append((device, memory, addresses))
    if not torch.cuda.is_current_stream_capturing():
        _unpin_waiting()


def _unpin_waiting() -> None:
    while _to_unpin:
        device, _memory, addresses = _to_unpin.pop()
        torch.cuda.synchronize(device)
        for address in addresses:
            torch.cuda.cudart().cudaHostUnregister(address)
