"""Makes the arena call the OpenCL loader that PyOpenCL calls, since the system may have none."""

import os

from pyopencl import _cl

from clarena import _native

_VARIABLE = "OPENCL_DYLIB_PATH"


def load_opencl() -> None:
    # On Windows a module does not export its dependencies' symbols, but PyOpenCL bundles no loader.
    if os.name == "nt" or _VARIABLE in os.environ:
        return
    # The symbols of a shared library include those of the loader that it was linked to.
    os.environ[_VARIABLE] = _cl.__file__
    try:
        _native.load_opencl()
    finally:
        del os.environ[_VARIABLE]
