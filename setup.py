"""Compile the extension ahead of time, if the torch that will use it can be imported.

Otherwise, as under pip's build isolation, the package carries only its C++ sources and compiles
them on first use. Both ways follow gradwalk/_extension/recipe.py.
"""

import os
import runpy
from pathlib import Path
from typing import Any

from setuptools import setup

recipe = runpy.run_path(str(Path(__file__).parent / "gradwalk" / "_extension" / "recipe.py"))


def ahead_of_time() -> dict[str, Any]:
    try:
        from torch.utils.cpp_extension import BuildExtension, CppExtension

        include_dirs = recipe["include_dirs"]()
    except ImportError:
        return {}

    class Build(BuildExtension):
        def run(self) -> None:
            self.force = True  # a binary left in build/ may have been made for another torch
            binary = Path(self.get_ext_fullpath("gradwalk._C"))
            key_file = binary.with_name(recipe["KEY_FILE"])
            key_file.unlink(missing_ok=True)
            binary.unlink(missing_ok=True)
            try:
                super().run()
            except Exception as error:
                self.warn(f"gradwalk will compile on first use instead, since: {error}")
            else:
                key_file.write_text(recipe["key"]())

    extension = CppExtension(
        "gradwalk._C",
        [os.path.relpath(source) for source in recipe["sources"]()],
        include_dirs=include_dirs,
        extra_compile_args=list(recipe["FLAGS"]),
    )
    return {"ext_modules": [extension], "cmdclass": {"build_ext": Build}}


setup(**ahead_of_time())
