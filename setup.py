"""Compile the modules that `datafetch/compiled.py` lists. Without a C compiler they install as they are."""

import os
import runpy
import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

compiled = runpy.run_path(os.path.join("datafetch", "compiled.py"))
FOLDER = compiled["folder_name"]()


class Build(build_ext):
    def run(self):
        for package in (Path("datafetch"), Path(self.build_lib, "datafetch")):
            for old in package.glob("_built_*"):
                shutil.rmtree(old)
        self.parallel = self.parallel or True
        super().run()

    def build_extensions(self):
        from Cython.Build import cythonize

        # Only the .pxd files give types, so that a module behaves as its source does.
        directives = {"language_level": 3, "annotation_typing": False, "infer_types": False, "auto_pickle": False}
        for extension in self.extensions:
            named = Extension(extension.name.replace(f".{FOLDER}", ""), extension.sources)
            (made,) = cythonize(named, build_dir=self.build_temp, compiler_directives=directives, quiet=True)
            extension.sources = made.sources
            if self.compiler.compiler_type == "unix":
                extension.extra_compile_args = ["-O2", "-g0", "-fno-plt", "-w"]
        super().build_extensions()

    def copy_extensions_to_source(self):
        if (built := Path(self.build_lib, "datafetch", FOLDER)).exists():
            shutil.copytree(built, Path("datafetch", FOLDER))


def extension(module):
    source, *others = map(str, compiled["sources_of"](module))
    name = f"datafetch.{FOLDER}.{module.replace('/', '.')}"
    return Extension(name, [source], depends=others, include_dirs=[os.path.dirname(source)], optional=True)


setup(ext_modules=list(map(extension, compiled["MODULES"])), cmdclass={"build_ext": Build})
