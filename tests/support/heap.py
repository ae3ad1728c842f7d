"""Keeps page faults and the garbage collector from taking more time than the tests themselves."""

import ctypes
import gc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's


def tune():
    """glibc would map each large tensor anew, and fault its pages in. Traces make millions of objects."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 512 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    gc.set_threshold(100_000)


def freeze_survivors():
    """Later collections pass over them. An export's check starts with a full one."""
    gc.collect()
    gc.freeze()
