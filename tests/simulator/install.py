"""Gives the environment that runs this file a simulated GPU, by replacing its CUDA runtime.

The environment needs the CUDA 13 wheel of torch, and is of no use with a real GPU afterwards.
docs/reference/platforms.md says what the simulator shows and what it cannot.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
SITE = Path(sysconfig.get_path("purelib"))
LIBRARIES = SITE / "nvidia/cu13/lib"
# Where this folder is hidden, the loader looks for the driver in ld.so.cache, as it does on a host.
DRIVER_FOLDER = LIBRARIES / "driver"
# The runtime's wheel lacks the folder `crt` that its headers include, and Triton's has it.
HEADERS = [SITE / "nvidia/cu13/include", SITE / "triton/backends/nvidia/include"]
DEVICE, DRIVER = DRIVER_FOLDER / "libsimulated_gpu.so", DRIVER_FOLDER / "libcuda.so.1"
NVML, RUNTIME = DRIVER_FOLDER / "libnvidia-ml.so.1", LIBRARIES / "libcudart.so.13"


def put(path, content):
    """Writes a new file, so that a running process, or another link, keeps the old one."""
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_bytes(content)


def symbols(which, *files):
    command = ["nm", "--dynamic", "--format=just-symbols", which, *files]
    listed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {line.partition("@")[0] for line in listed.splitlines()}


def build(library, source, needs=(), exports=()):
    """Compiles one library. Each of `exports` that `source` lacks becomes a call that succeeds."""
    defined = set(re.findall(r"^\w[^(]*?(\w+)\(", (HERE / source).read_text(), re.MULTILINE))
    with tempfile.TemporaryDirectory() as scratch:
        stubs, built = Path(scratch, "stubs.c"), Path(scratch, library.name)
        stubs.write_text("".join(f"int {x}(void) {{ return 0; }}\n" for x in {*exports} - defined))
        command = ["gcc", "-shared", "-fPIC", "-O1", "-Wall", "-Werror", HERE / source, stubs]
        command += [f"-isystem{folder}" for folder in HEADERS]
        command += [f"-Wl,-soname,{library.name},--default-symver,--no-as-needed"]
        command += [f"-Wl,-rpath,$ORIGIN/{os.path.relpath(DRIVER_FOLDER, library.parent)}"]
        subprocess.run([*command, *needs, "-o", built], check=True)
        put(library, built.read_bytes())


def install_libraries():
    real = LIBRARIES / "real-runtime"
    if not real.exists():
        shutil.copy(RUNTIME, real)
    for each in (DEVICE, DRIVER, NVML):  # torch would find one here first
        (LIBRARIES / each.name).unlink(missing_ok=True)
    wanted = symbols("--undefined-only", *SITE.glob("torch/lib/*.so"))
    build(DEVICE, "device.c")
    build(NVML, "nvml.c", [DEVICE])
    build(DRIVER, "driver.c", [DEVICE], [x for x in wanted if re.match("cu(?!File)[A-Z]", x)])
    # Loaded along with the runtime, these are what `dlopen` finds later, and never the host's own.
    offered = [x for x in symbols("--defined-only", real) if x.isidentifier()]
    build(RUNTIME, "runtime.c", [DEVICE, DRIVER, NVML], offered)


def install_kernels():
    """Registers them as a device backend, which torch loads when it is imported."""
    put(SITE / "torch/_simulated_kernels.py", (HERE / "kernels.py").read_bytes())
    put(SITE / "simulated_gpu.py", (HERE / "simulated_gpu.py").read_bytes())
    record = SITE / "simulated_gpu-1.dist-info"
    put(record / "METADATA", b"Metadata-Version: 2.1\nName: simulated-gpu\nVersion: 1\n")
    entry = b"[torch.backends]\nsimulated_gpu = torch._simulated_kernels:register\n"
    put(record / "entry_points.txt", entry)


if __name__ == "__main__":
    if sys.prefix == sys.base_prefix or not RUNTIME.exists():
        sys.exit("This needs a virtual environment with torch for CUDA 13: make test-simulated-gpu")
    install_libraries()
    install_kernels()
