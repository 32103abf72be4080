"""Compile the modules that `datafetch/compiled.py` lists. Without a C compiler they install as they are."""

import os
import runpy
import shutil
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

compiled = runpy.run_path(os.path.join("datafetch", "compiled.py"))
FOLDER = compiled["folder_name"]()
# Only the .pxd files give types, so that a module behaves as its source does.
DIRECTIVES = {"language_level": 3, "annotation_typing": False, "infer_types": False, "auto_pickle": False}


def remove_built(root):
    for old in Path(root, "datafetch").glob("_built_*"):
        shutil.rmtree(old)


class Build(build_ext):
    def build_extensions(self):
        from Cython.Build import cythonize

        remove_built(self.build_lib)
        self.parallel = self.parallel or True
        try:
            for extension in self.extensions:
                named = Extension(extension.name.replace(f".{FOLDER}", ""), extension.sources)
                (made,) = cythonize(named, build_dir=self.build_temp, compiler_directives=DIRECTIVES, quiet=True)
                extension.sources = made.sources
                if self.compiler.compiler_type == "unix":
                    extension.extra_compile_args = ["-O2", "-g0", "-w", "-fno-plt", "-ffunction-sections"]
                if sys.platform == "linux":
                    # An op evicts our code from the caches. Sorted by name, what runs next lies on few pages.
                    extension.extra_link_args = ["-Wl,--sort-section=name"]
            super().build_extensions()
        except Exception as error:
            self.warn(f"datafetch was not compiled, so recording will cost more: {error}")
            remove_built(self.build_lib)

    def copy_extensions_to_source(self):
        remove_built(".")
        if (built := Path(self.build_lib, "datafetch", FOLDER)).exists():
            shutil.copytree(built, Path("datafetch", FOLDER))


def extension(module):
    source, *others = map(os.path.relpath, compiled["sources_of"](module))
    name = f"datafetch.{FOLDER}.{module.replace('/', '.')}"
    return Extension(name, [source], depends=others, include_dirs=[os.path.dirname(source)])


# The compiled code counts on CPython's objects and on its global lock.
can_compile = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
setup(ext_modules=list(map(extension, compiled["MODULES"])) if can_compile else [], cmdclass={"build_ext": Build})
