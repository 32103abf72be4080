"""Build the one optional C extension. Without a C compiler the package installs all the same."""

import sys
import sysconfig

from setuptools import Extension, setup

kernels = Extension(
    "datafetch._kernels",
    ["datafetch/_kernels.c"],
    # Many Pythons build extensions with -O2, at which GCC vectorises few loops.
    extra_compile_args=[] if sys.platform == "win32" else ["-O3"],
    py_limited_api=True,
    optional=True,
)

if sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED"):
    setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
else:
    setup()  # Other interpreters have no stable ABI.
