"""What a test that runs on the simulator can ask of it."""

import ctypes
from contextlib import contextmanager
from functools import cache

import torch


@cache
def _library():
    library = ctypes.CDLL("libcudasim.so")
    library.simCount.restype = ctypes.c_long
    return library


def count(name):
    """The calls of a CUDA function, or "kernels", "syncs", "collectives", "pinned bytes" or "product flops"."""
    return _library().simCount(name.encode())


def occupy(seconds):
    """Launches a kernel that takes this long on the current stream."""
    _library().simOccupy(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), ctypes.c_double(seconds))


def skip_ahead():
    """Moves the device's clock to when all its work is done."""
    _library().simSkipAhead()


def set_collective_seconds(seconds):
    _library().simSetCollectiveSeconds(ctypes.c_double(seconds))


@contextmanager
def broken():
    """Queries of events fail, as they do after an illegal memory access."""
    _library().simSetBroken(1)
    try:
        yield
    finally:
        _library().simSetBroken(0)


def join_job(ranks):
    """Makes this process rank 0 of an NCCL job."""
    torch.cuda.set_device(0)
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=ranks)
