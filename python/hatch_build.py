"""Builds libferry into the wheel. It needs Go, a C compiler and Python's headers."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class LibraryHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if not shutil.which("go"):
            raise RuntimeError("building ferry needs Go 1.26 or later on PATH")
        self.scratch = tempfile.TemporaryDirectory()
        library = f"{self.scratch.name}/libferry.so"
        subprocess.run(
            ["go", "build", "-buildmode=c-shared", "-trimpath", "-ldflags=-s", "-o", library, "./cmd/libferry"],
            cwd=Path(self.root).parent,
            env={**os.environ, "CGO_ENABLED": "1"},
            check=True,
        )
        build_data["force_include"][library] = "ferry/libferry.so"
        shim, headers = f"{self.scratch.name}/_shim.abi3.so", sysconfig.get_path("include")
        flags = ["-O3", "-Wall", "-shared", "-fPIC", f"-I{headers}", "-o", shim]
        subprocess.run([os.environ.get("CC", "cc"), *flags, f"{self.root}/ferry/_shim.c"], check=True)
        build_data["force_include"][shim] = "ferry/_shim.abi3.so"
        build_data["pure_python"] = False
        build_data["tag"] = "cp311-abi3-" + sysconfig.get_platform().replace("-", "_")
