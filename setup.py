"""Compile both binaries ahead of time, if the torch that will use them can be imported.

Otherwise, as under pip's build isolation, the package carries only its C++ sources and compiles
them on first use. Both ways follow gradwalk/_walk/recipe.py.
"""

import os
import runpy
from pathlib import Path
from typing import Any

from setuptools import setup

recipe = runpy.run_path(str(Path(__file__).parent / "gradwalk" / "_walk" / "recipe.py"))
binaries = recipe["WALKER"], recipe["TRACER"]


def ahead_of_time() -> dict[str, Any]:
    try:
        from torch.utils.cpp_extension import BuildExtension, CppExtension

        include_dirs = recipe["include_dirs"]()
    except ImportError:
        return {}

    class Build(BuildExtension):
        def run(self) -> None:
            self.force = True  # a binary left in build/ may have been made for another torch
            files = {each: Path(self.get_ext_fullpath(each.module)) for each in binaries}
            for file in files.values():
                recipe["key_file"](file).unlink(missing_ok=True)
                file.unlink(missing_ok=True)
            try:
                super().run()
            except Exception as error:
                self.warn(f"gradwalk will compile on first use instead, since: {error}")
            else:
                for each, file in files.items():
                    recipe["key_file"](file).write_text(recipe["key"](each.folder))

    extensions = [
        CppExtension(
            each.module,
            [os.path.relpath(source) for source in each.sources()],
            include_dirs=include_dirs,
            extra_compile_args=list(recipe["FLAGS"]),
        )
        for each in binaries
    ]
    return {"ext_modules": extensions, "cmdclass": {"build_ext": Build}}


setup(**ahead_of_time())
