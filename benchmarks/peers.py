"""The environment that holds TensorFlow and PyTorch, which are no dependencies of replicax."""

import subprocess
import sys
import sysconfig
from pathlib import Path

DEFAULT_ENVIRONMENT = Path(__file__).parent.parent / ".venv" / "peers"
_TENSORFLOW, _TORCH = "2.22.*", "2.13.0"


def _tensorflow_for(platform):
    if platform == "gpu":
        return "tensorflow[and-cuda]"
    return "tensorflow-cpu" if sysconfig.get_platform() == "linux-x86_64" else "tensorflow"


def python_with_peers(environment, platform):
    """The Python of this environment. The default one is made and filled on first use."""
    python = Path(environment or DEFAULT_ENVIRONMENT) / "bin" / "python"
    if environment:
        if not python.exists():
            raise SystemExit(f"{python} does not exist. Give --peers a virtual environment.")
        return str(python)
    requirements = [f"{_tensorflow_for(platform)}=={_TENSORFLOW}", f"torch=={_TORCH}"]
    stamp = DEFAULT_ENVIRONMENT / "installed.txt"
    if not stamp.exists() or stamp.read_text().split() != requirements:
        print(f"Installing {' and '.join(requirements)} into {DEFAULT_ENVIRONMENT}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", DEFAULT_ENVIRONMENT], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        stamp.write_text("\n".join(requirements))
    return str(python)
