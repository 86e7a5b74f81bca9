"""Compile the simulated GPU for the installed torch."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent
COMPILER = os.environ.get("CXX", "c++")
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "lightning-yafsdp", "simulated-gpu")
# Found without importing torch, which must come after the simulated GPU.
TORCH = Path(importlib.util.find_spec("torch").origin).parent
PYTHON_HEADERS = Path(sysconfig.get_path("include"))


def obstacle():
    """Why the simulated GPU cannot be built here, or None."""
    if shutil.which(COMPILER) is None:
        return f"it needs a C++ compiler, and {COMPILER} was not found"
    if not (PYTHON_HEADERS / "Python.h").exists():
        return f"it needs Python's headers, which are not in {PYTHON_HEADERS}"
    if list(TORCH.glob("lib/libtorch_cuda.*")):
        return "it takes the place of CUDA, so it needs the CPU build of torch. Install that one into the environment"
    return None


def build():
    """Return the path of the extension module. Only what has changed since an earlier build is compiled."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock, ThreadPoolExecutor(os.cpu_count()) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        objects = list(pool.map(_compile, sorted(SOURCES.glob("*.cpp"))))
        libraries = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python"]
        return _make(".so", ["-shared", *objects, *libraries], key=[*objects, *libraries])


def _compile(source):
    headers = [f"-isystem{TORCH}/include", f"-isystem{PYTHON_HEADERS}"]
    flags = ["-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden", "-DUSE_DISTRIBUTED"]
    versions = [importlib.metadata.version("torch"), sysconfig.get_config_var("SOABI")]
    key = [*flags, *versions, source.read_text(), (SOURCES / "device.h").read_text()]
    return _make(".o", ["-c", source, *flags, *headers], key=key)


def _make(suffix, arguments, *, key):
    target = CACHE / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}{suffix}"
    if not target.exists():
        unfinished = target.with_suffix(".tmp")
        subprocess.run([COMPILER, *arguments, "-o", unfinished], check=True)
        unfinished.rename(target)
    return target
