"""Installs the CUDA build of torch into the user's cache, and compiles the libraries that it loads."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs

SOURCES = Path(__file__).parent
ROOT = SOURCES.parents[2]
NVML = SOURCES.with_name("nvml.c")
# The versions that go with each torch. The last two are for their headers alone. From 2.15, NCCL's backend is nccl2.
PACKAGES = {
    "2.13.0": ("triton==3.7.1", "nvidia-cuda-runtime==13.0.96", "nvidia-cuda-crt==13.0.88"),
    "2.16.0": ("triton==3.9.0", "nvidia-cuda-runtime==13.2.86", "nvidia-cuda-crt==13.2.86"),
}
USUAL_TORCH, NEWEST_TORCH = PACKAGES
HOME = platformdirs.user_cache_path("mfu-exporter-cuda-sim")


def _run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def _made_once(kind, inputs, make):
    """A folder that `make` has filled, named after all that it depends on."""
    folder = HOME / f"{kind}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".done").exists():
            make(folder)
            (folder / ".done").touch()
    return folder


def _install(site, packages):
    """With uv, which takes PyPI's build where pip would prefer a local "+cpu" one."""
    options = ("--quiet", "--no-deps", "--python", sys.executable, "--target", site)
    _run(sys.executable, "-m", "uv", "pip", "install", *options, *packages)
    shutil.rmtree(site / "nvidia/cu13/lib")  # the real runtime, which torch would prefer


def _compile(site, folder):
    headers, torch_libraries = site / "nvidia/cu13/include", sorted((site / "torch/lib").glob("*.so"))
    _run("g++", "-std=c++20", "-O2", "-fPIC", "-c", f"-I{headers}", *SOURCES.glob("*.cpp"), cwd=folder)
    objects = list(folder.glob("*.o"))

    # Every other function that torch links to, or that Triton may look up in the driver, succeeds and does nothing.
    linked = re.findall(r" U (\w+)@*(\S*)", _run("nm", "--dynamic", "--undefined-only", *torch_libraries))
    needed = {name for name, version in linked if re.match(r"_*(cu|nccl|nv)", name) or re.match("libcu|NVSH", version)}
    driver = _run("gcc", "-E", "-P", headers / "cuda.h")
    needed |= set(re.findall(r"CUresult\s+(cu\w+)\(", driver))
    needed -= set(_run("nm", "--defined-only", "--just-symbols", *objects).split())
    (folder / "idle.c").write_text("".join(f"long {name}(void) {{ return 0; }}\n" for name in sorted(needed)))
    _run("gcc", "-fPIC", "-c", "idle.c", "-o", "idle.obj", cwd=folder)
    _run("g++", "-shared", *objects, "idle.obj", "-o", "libcudasim.so", cwd=folder)

    # Each library that torch asks for is an empty one with the right symbol version, which loads the simulator.
    for name in set(re.findall(r"NEEDED.*\[(lib(?:cu|nccl|nv).*)\]", _run("readelf", "--dynamic", *torch_libraries))):
        (folder / "version").write_text(f"{'NVSHMEM' if 'nvshmem' in name else name} {{}};")
        options = f"-Wl,-soname,{name},--version-script,version,--no-as-needed"
        _run("gcc", "-shared", "-xc", os.devnull, options, "-L.", "-lcudasim", "-o", name, cwd=folder)
    _run("gcc", "-shared", "-fPIC", NVML, "-o", "libnvidia-ml.so.1", cwd=folder)


def variables(torch=USUAL_TORCH):
    """The environment in which this Python runs on the simulator. The first call takes a minute or two."""
    packages = (f"torch=={torch}", *PACKAGES[torch])
    site = _made_once("site", (packages, sys.version_info[:2]), lambda folder: _install(folder, packages))
    sources = [path.read_bytes() for path in (*sorted(SOURCES.glob("*.[ch]*")), NVML, Path(__file__))]
    libraries = _made_once("lib", (packages, sources), lambda folder: _compile(site, folder))
    return {
        "CUDA_SIM": "1",
        "PYTHONPATH": f"{site}{os.pathsep}{ROOT}",
        **dict.fromkeys(("LD_LIBRARY_PATH", "LIBRARY_PATH", "TRITON_LIBCUDA_PATH"), str(libraries)),
        "TRITON_CACHE_DIR": str(libraries / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(libraries / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",  # cuDNN is not simulated
        "TORCH_NCCL_ENABLE_MONITORING": "0",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
