"""Gives the environment that runs this file a simulated GPU, by replacing its CUDA runtime.

The environment needs the CUDA 13 wheel of torch, and is of no use with a real GPU afterwards.
docs/gpu.md says what the simulator shows and what it cannot.
"""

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
# The runtime's wheel lacks the folder `crt` that its headers include, and Triton's has it.
HEADERS = [SITE / "nvidia/cu13/include", SITE / "triton/backends/nvidia/include"]
DEVICE, DRIVER, NVML = "libsimulated_gpu.so", "libcuda.so.1", "libnvidia-ml.so.1"
RUNTIME = "libcudart.so.13"


def symbols(which, *files):
    command = ["nm", "--dynamic", "--format=just-symbols", which, *files]
    listed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {line.partition("@")[0] for line in listed.splitlines()}


def build(name, source, needs=(), exports=()):
    """Compiles one library. Each of `exports` that `source` lacks becomes a call that succeeds."""
    defined = set(re.findall(r"^\w[^(]*?(\w+)\(", (HERE / source).read_text(), re.MULTILINE))
    with tempfile.TemporaryDirectory() as scratch:
        stubs, built = Path(scratch, "stubs.c"), Path(scratch, name)
        stubs.write_text("".join(f"int {x}(void) {{ return 0; }}\n" for x in {*exports} - defined))
        command = ["gcc", "-shared", "-fPIC", "-O1", "-Wall", "-Werror", HERE / source, stubs]
        command += [f"-isystem{folder}" for folder in HEADERS]
        command += [f"-Wl,-soname,{name},-rpath,$ORIGIN,--default-symver,--no-as-needed"]
        subprocess.run([*command, *(LIBRARIES / each for each in needs), "-o", built], check=True)
        (LIBRARIES / name).unlink(missing_ok=True)  # a running process keeps the old file
        shutil.copy(built, LIBRARIES / name)


def install_libraries():
    real = LIBRARIES / "real-runtime"
    if not real.exists():
        shutil.copy(LIBRARIES / RUNTIME, real)
    wanted = symbols("--undefined-only", *SITE.glob("torch/lib/*.so"))
    build(DEVICE, "device.c")
    build(NVML, "nvml.c", [DEVICE])
    build(DRIVER, "driver.c", [DEVICE], [x for x in wanted if re.match("cu(?!File)[A-Z]", x)])
    # Loaded along with the runtime, these are what `dlopen` finds later, and never the host's own.
    offered = [x for x in symbols("--defined-only", real) if x.isidentifier()]
    build(RUNTIME, "runtime.c", [DEVICE, DRIVER, NVML], offered)


def install_kernels():
    """Registers them as a device backend, which torch loads when it is imported."""
    shutil.copy(HERE / "kernels.py", SITE / "torch/_simulated_kernels.py")
    shutil.copy(HERE / "simulated_gpu.py", SITE)
    record = SITE / "simulated_gpu-1.dist-info"
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: simulated-gpu\nVersion: 1\n")
    entry = "[torch.backends]\nsimulated_gpu = torch._simulated_kernels:register\n"
    (record / "entry_points.txt").write_text(entry)


if __name__ == "__main__":
    if sys.prefix == sys.base_prefix or not (LIBRARIES / RUNTIME).exists():
        sys.exit("This needs a virtual environment with torch for CUDA 13: make test-simulated-gpu")
    install_libraries()
    install_kernels()
