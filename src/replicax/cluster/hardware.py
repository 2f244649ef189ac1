"""Which accelerators this machine has, found without starting JAX or using the network."""

import glob
import importlib.util
import os
import pathlib
import re

import jax

GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")

_GOOGLE_PCI_VENDOR = "0x1ae0"
_PCI_STORAGE_AND_NETWORK = ("0x01", "0x02")
_NVIDIA_VERSION_FILE = pathlib.Path("/proc/driver/nvidia/version")

# Maps a share of GPUs that we put in the environment to all the GPUs of the node.
_narrowed_from: dict[str, list[str]] = {}


def gpu_variable() -> str:
    """The environment variable that chooses a process's GPUs on this machine."""
    in_use = (name for name in GPU_VARIABLES if name in os.environ)
    return next(in_use, GPU_VARIABLES[1] if os.path.exists("/dev/kfd") else GPU_VARIABLES[0])


def visible_gpus() -> list[str]:
    """The ids of the GPUs that this process may use, as `gpu_variable()` spells them."""
    listed = os.environ.get(gpu_variable())
    if listed is not None:
        ids = [entry.strip() for entry in listed.split(",")]
        return [entry for entry in ids if re.match(r"[0-9]|GPU-|MIG-", entry)]
    nodes = "/dev/dri/renderD*" if os.path.exists("/dev/kfd") else "/dev/nvidia[0-9]*"
    return [str(index) for index, _ in enumerate(glob.glob(nodes))]


def node_gpus() -> list[str]:
    """`visible_gpus()` as they were before `keep_gpus`, so that no share is split again."""
    visible = visible_gpus()
    return _narrowed_from.get(",".join(visible), visible)


def keep_gpus(share: list[str]) -> None:
    """Hides the other GPUs from this process, unless JAX has been told which ones to use."""
    if share and not jax.distributed.is_initialized() and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        _narrowed_from[",".join(share)] = node_gpus()
        os.environ[gpu_variable()] = ",".join(share)


def nvidia_driver() -> int | None:
    """The major version of NVIDIA's driver, if it is loaded."""
    try:
        found = re.search(r"\s(\d{3,})\.\d+", _NVIDIA_VERSION_FILE.read_text())
    except OSError:
        return None
    return int(found[1]) if found else None


def usable_gpus() -> list[str]:
    """`visible_gpus()`, or none where JAX is told not to use GPUs or has no plugin for them."""
    plugin = importlib.util.find_spec("jax_plugins") is not None
    return visible_gpus() if plugin and platform_allowed("cuda", "rocm", "gpu") else []


def uses_tpu() -> bool:
    """Whether JAX will start on TPU chips here."""
    return platform_allowed("tpu") and has_libtpu() and has_tpu_chips()


def platform_allowed(*names: str) -> bool:
    """False if `JAX_PLATFORMS` is set and lists none of `names`."""
    platforms = jax.config.jax_platforms
    return not platforms or any(name.strip() in names for name in platforms.split(","))


def has_libtpu() -> bool:
    """Whether the TPU runtime is installed."""
    return importlib.util.find_spec("libtpu") is not None or "TPU_LIBRARY_PATH" in os.environ


def has_tpu_chips() -> bool:
    """Whether TPU chips are attached. Google's other PCI devices are disks and network cards."""
    for device in pathlib.Path("/sys/bus/pci/devices").glob("*"):
        try:
            if (device / "vendor").read_text().strip() != _GOOGLE_PCI_VENDOR:
                continue
            if not (device / "class").read_text().startswith(_PCI_STORAGE_AND_NETWORK):
                return bool(glob.glob("/dev/accel*") or glob.glob("/dev/vfio/[0-9]*"))
        except OSError:
            continue
    return False
