"""The environment that holds TensorFlow and PyTorch, which are no dependencies of replicax."""

import subprocess
import sys
from pathlib import Path

DEFAULT_ENVIRONMENT = Path(__file__).parent.parent / ".venv-peers"
_TENSORFLOW, _TORCH = "2.22.*", "2.13.0"


def python_with_peers(environment, platform):
    """The Python of this environment. The default one is made and filled on first use."""
    python = Path(environment or DEFAULT_ENVIRONMENT) / "bin" / "python"
    if environment:
        if not python.exists():
            raise SystemExit(f"{python} does not exist. Give --peers a virtual environment.")
        return str(python)
    name = "tensorflow[and-cuda]" if platform == "gpu" else "tensorflow"
    requirements = [f"{name}=={_TENSORFLOW}", f"torch=={_TORCH}"]
    stamp = DEFAULT_ENVIRONMENT / "installed.txt"
    if not stamp.exists() or stamp.read_text().split() != requirements:
        print(f"Installing {' and '.join(requirements)} into {DEFAULT_ENVIRONMENT}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", DEFAULT_ENVIRONMENT], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        stamp.write_text("\n".join(requirements))
    return str(python)
