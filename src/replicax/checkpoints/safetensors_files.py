"""Reads regions of the arrays in safetensors files, and writes such a file array by array.

The `safetensors` package checks and lists a file. The bytes are moved here, because its writer
needs all arrays at once, and its NumPy reader has no 8-bit floats.
"""

import contextlib
import json
import math
import os
import pathlib
import uuid
from collections.abc import Iterable, Iterator, Mapping
from types import EllipsisType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from replicax.core.arrays import Shape
from replicax.variables.storage import Region

SINGLE_FILE = "model.safetensors"
_INDEX_ENDING = ".safetensors.index.json"
_LENGTH_BYTES = 8  # A file starts with the length of its JSON header.
_MAPPED_BYTES = 4 << 20

_NAMES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64", "F8_E4M3": "float8_e4m3fn"}
_NAMES |= {"F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
_NAMES |= {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"}
_NAMES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_NAMES |= {
    f"{kind[0].upper()}{n}": f"{kind}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)
}
_CODES = {name: code for code, name in _NAMES.items()}


class FileArray(NamedTuple):
    """Where one array's bytes lie."""

    file: pathlib.Path
    offset: int
    shape: Shape
    dtype: np.dtype

    def view(self, region: Region) -> np.ndarray:
        """A map of the file, which is read only where it is used, and let go with the result."""
        if 0 in self.shape:
            return np.zeros(self.shape, self.dtype)[region]
        flat = np.memmap(self.file, self.dtype, "r", self.offset, (math.prod(self.shape),))
        whole = np.asarray(flat).reshape(self.shape)
        return whole[region] if region else whole

    def views(self, region: Region) -> Iterator[tuple[slice | EllipsisType, np.ndarray]]:
        """A few of the region's rows at a time, with their place in it.

        Pages count as the process's memory for as long as they are mapped.
        """
        if not region:
            yield ..., self.view(region)
            return
        first, rest = region[0].start, region[1:]
        shape = region[0].stop - first, *self.shape[1:]
        for start, stop in row_spans(shape, self.dtype, _MAPPED_BYTES):
            yield slice(start, stop), self.view((slice(first + start, first + stop), *rest))


def row_spans(shape: Shape, dtype: np.dtype, most_bytes: int) -> Iterator[tuple[int, int]]:
    """Cuts axis 0 into spans of at most `most_bytes`, or of one row."""
    rows = max(1, most_bytes // max(1, math.prod(shape[1:]) * dtype.itemsize))
    return ((start, min(start + rows, shape[0])) for start in range(0, shape[0], rows))


def local_path(path: str | os.PathLike[str]) -> pathlib.Path:
    if "://" in os.fspath(path):
        raise ValueError(f"{path} is a URL, but safetensors files must be local. Copy or mount it.")
    return pathlib.Path(path).expanduser()


def list_arrays(path: pathlib.Path) -> dict[str, FileArray]:
    """The arrays of one file, of an index, or of a folder that has either."""
    file = _main_file(path) if path.is_dir() else path
    if file.suffix.lower() != ".json":
        return _arrays_in(file)
    places = _read_index(file)
    listed = {name: _arrays_in(file.parent / name) for name in sorted(set(places.values()))}
    for key, name in places.items():
        if key not in listed[name]:
            raise ValueError(
                f"{file} puts {key!r} in {name}, which does not hold it. Download both again."
            )
    return {key: listed[name][key] for key, name in places.items()}


def _main_file(folder: pathlib.Path) -> pathlib.Path:
    usual = [folder / SINGLE_FILE, folder / f"model{_INDEX_ENDING}"]
    found = [file for file in usual if file.exists()][:1]
    found = (
        found or sorted(folder.glob(f"*{_INDEX_ENDING}")) or sorted(folder.glob("*.safetensors"))
    )
    if not found:
        raise FileNotFoundError(f"{folder} has no safetensors file. Pass the folder that has.")
    if len(found) > 1:
        raise ValueError(
            f"{folder} has {[file.name for file in found]}, and no `model{_INDEX_ENDING}` that "
            "joins them. Pass one of those files, or download the index."
        )
    return found[0]


def _read_index(file: pathlib.Path) -> dict[str, str]:
    """The name of each key's file."""
    try:
        index = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}. Download it again.") from None
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise ValueError(
            f"{file} has no 'weight_map' from keys to file names. Pass a `*{_INDEX_ENDING}`, a "
            "safetensors file or the model's folder."
        )
    return places


def _arrays_in(file: pathlib.Path) -> dict[str, FileArray]:
    import safetensors

    if not file.is_file():
        raise FileNotFoundError(f"There is no file {file}. Correct the path, or download it.")
    with file.open("rb") as stream:
        offset = _LENGTH_BYTES + int.from_bytes(stream.read(_LENGTH_BYTES), "little")
    try:
        with safetensors.safe_open(file, framework="numpy") as opened:
            slices = {key: opened.get_slice(key) for key in opened.offset_keys()}
            types = {key: (tuple(x.get_shape()), x.get_dtype()) for key, x in slices.items()}
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{file} is truncated, or is no safetensors file: it has {file.stat().st_size} bytes "
            f"({error}). Download or save it again. From Git, run `git lfs pull`."
        ) from None
    found = {}
    for key, (shape, code) in types.items():  # The package has checked that they leave no gaps.
        if code not in _NAMES:
            raise ValueError(
                f"{key!r} in {file} has the packed dtype {code}. Convert it to 8 bits or more."
            )
        found[key] = FileArray(file, offset, shape, jnp.dtype(_NAMES[code]))
        offset += math.prod(shape) * found[key].dtype.itemsize
    return found


def header_for(types: Mapping[str, tuple[Shape, np.dtype]]) -> bytes:
    """The start of a file that holds arrays of these types, in this order."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}  # `transformers` needs this.
    start = 0
    for key, (shape, dtype) in types.items():
        if dtype.name not in _CODES:
            raise TypeError(f"{key!r} has the dtype {dtype}, which safetensors lacks. Convert it.")
        end = start + math.prod(shape) * dtype.itemsize
        entries[key] = {"dtype": _CODES[dtype.name], "shape": shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # So that the arrays are aligned.
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def write_file(file: pathlib.Path, header: bytes, parts: Iterable[np.ndarray]) -> None:
    """Writes the arrays' parts in order. `file` appears, or is replaced, only once it is whole."""
    with _draft_of(file) as draft, draft.open("wb") as stream:
        stream.write(header)
        for part in parts:
            stream.write(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
            del part  # Before the next one is fetched.
        stream.flush()
        os.fsync(stream.fileno())


@contextlib.contextmanager
def _draft_of(file: pathlib.Path) -> Iterator[pathlib.Path]:
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name}.{uuid.uuid4().hex}")
    try:
        yield draft
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
