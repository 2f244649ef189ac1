"""Executes notebooks, by default all in this folder, and fails if any cell raises."""

import argparse
import os
import pathlib
import sys
import tempfile
import time

import nbclient
import nbformat
from traitlets.config import Config

FOLDER = pathlib.Path(__file__).resolve().parent
CELL_SECONDS = 300


def execute(path):
    """The notebook with new outputs. It runs in an empty folder, with a kernel of its own."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        options = {"timeout": CELL_SECONDS, "record_timing": False, "coalesce_streams": True}
        if os.name == "posix":  # A socket file, so that no port is open.
            options["config"] = Config(KernelManager={"transport": "ipc", "ip": f"{folder}/kernel"})
        return nbclient.execute(notebook, cwd=folder, kernel_name="python3", **options)


def save(notebook, path):
    text = nbformat.writes(notebook)
    for local in (FOLDER.parent, sys.prefix, pathlib.Path.home(), tempfile.gettempdir()):
        if f"{local}/" in text:
            sys.exit(f"{path.name} is not saved: its outputs name the local folder {local}.")
    path.write_text(text + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=pathlib.Path)
    parser.add_argument("--save", action="store_true", help="store the new outputs")
    args = parser.parse_args()
    # CPU devices give the same outputs everywhere, and libtpu asks no cloud what machine this is.
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
    failed = []
    for path in args.notebooks or sorted(FOLDER.glob("*.ipynb")):
        start = time.monotonic()
        try:
            notebook = execute(path)
        except nbclient.exceptions.CellExecutionError as error:
            print(f"{path.name} failed:\n{error}", flush=True)
            failed.append(path.name)
            continue
        if args.save:
            save(notebook, path)
        print(f"{path.name} ran in {time.monotonic() - start:.0f} s", flush=True)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
