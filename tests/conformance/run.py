"""Records tf.distribute's answers to the cases, or compares a backend with them."""

import argparse
import importlib.util
import inspect
import json
import os
import pathlib
import sys
import threading
import traceback

import backends
import numpy as np

RTOL = 1e-5
ATOL = 1e-7  # Lets a float32 rounding residue match an exact zero.
CASE_SECONDS = 60
MATCHED_ERRORS = {c.__name__: c for c in (ValueError, RuntimeError, TypeError)}


def load_cases(directory):
    """Maps 'module.function' to each public function of each module."""
    cases = {}
    for path in sorted(directory.glob("*.py")):
        spec = importlib.util.spec_from_file_location(f"conformance_{path.stem}", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        for name, fn in vars(module).items():
            if inspect.isfunction(fn) and fn.__module__ == module.__name__ and name[0] != "_":
                cases[f"{path.stem}.{name}"] = fn
    return cases


def encode(value):
    """Turns a case's result into JSON values. Raised objects stay as they are."""
    if value is None or isinstance(value, (str, backends.Raised)):
        return value
    if isinstance(value, dict):
        return {k if isinstance(k, str) else f"#{k}": encode(v) for k, v in value.items()}
    if isinstance(value, (list, tuple)):
        return [encode(v) for v in value]
    array = backends.to_numpy(value)
    if array.ndim == 0:
        return array.item()
    return {"$array": array.dtype.kind, "shape": list(array.shape), "values": array.tolist()}


def encode_error(raised):
    for name, cls in MATCHED_ERRORS.items():
        if isinstance(raised.error, cls):
            return {"$raises": name}
    return {"$raises": "any", "tensorflow": type(raised.error).__name__}


def is_tagged(value, tag):
    return isinstance(value, dict) and tag in value


def same_numbers(kind, expected, got):
    if kind == "f":
        return np.allclose(got, expected, rtol=RTOL, atol=ATOL, equal_nan=True)
    return expected == got


def differences(expected, got, path="result"):
    """Yields (path, expected, got) for each place where the two disagree."""
    if is_tagged(expected, "$raises"):
        cls = MATCHED_ERRORS.get(expected["$raises"], Exception)
        same = isinstance(got, backends.Raised) and isinstance(got.error, cls)
    elif is_tagged(expected, "$array"):
        same = (
            is_tagged(got, "$array")
            and (got["$array"], got["shape"]) == (expected["$array"], expected["shape"])
            and same_numbers(got["$array"], expected["values"], got["values"])
        )
    elif isinstance(expected, dict) and isinstance(got, dict) and set(expected) == set(got):
        for key in expected:
            yield from differences(expected[key], got[key], f"{path}[{key!r}]")
        return
    elif isinstance(expected, list) and isinstance(got, list) and len(expected) == len(got):
        for i, (e, g) in enumerate(zip(expected, got)):
            yield from differences(e, g, f"{path}[{i}]")
        return
    else:
        kind = "f" if isinstance(expected, float) else None
        same = type(expected) is type(got) and same_numbers(kind, expected, got)
    if not same:
        yield path, expected, got


def execute(fn, d):
    """Runs a case in a new thread with its own environment. Returns (result, failure)."""
    outcome = []

    def body():
        try:
            result = encode(fn(d))
            if d.has_strategy():
                raise AssertionError("a scope is still entered at the end of the case")
            outcome.append((result, None))
        except Exception:
            outcome.append((None, traceback.format_exc(limit=-4).rstrip()))

    saved = dict(os.environ)
    for name in saved:
        if name == "TF_CONFIG" or name.startswith("SLURM_"):
            del os.environ[name]
    thread = threading.Thread(target=body, daemon=True)
    thread.start()
    thread.join(CASE_SECONDS)
    os.environ.clear()
    os.environ.update(saved)
    return outcome[0] if outcome else (None, f"no result within {CASE_SECONDS} s")


def report(name, lines):
    print(f"FAIL {name}", *("    " + line for line in lines), sep="\n", flush=True)


def record(cases, d, path):
    rows, failed = [], 0
    for name, fn in cases.items():
        result, failure = execute(fn, d)
        if failure:
            failed += 1
            report(name, failure.splitlines())
        else:
            rows.append(f"{json.dumps(name)}: {json.dumps(result, default=encode_error)}")
    if not failed:
        path.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    print(f"{len(rows)} recorded" if not failed else f"{failed} failed, nothing recorded")
    return failed


def compare(cases, d, expected):
    failed = 0
    for name, fn in cases.items():
        result, failure = execute(fn, d)
        if name not in expected:
            lines = ["no recorded value"]
        elif failure:
            lines = [f"expected {expected[name]}", "got", *failure.splitlines()]
        else:
            lines = []
            for path, e, g in differences(expected[name], result):
                lines += [path, f"  expected {e!r}", f"  got      {g!r}"]
        if lines:
            failed += 1
            report(name, lines)
    print(f"{len(cases) - failed} passed, {failed} failed")
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", required=True, choices=sorted(backends.BACKENDS))
    parser.add_argument("--record", action="store_true", help="write expected.json")
    parser.add_argument(
        "--cases", type=pathlib.Path, metavar="DIR", default=pathlib.Path(__file__).parent / "cases"
    )
    parser.add_argument("-k", default="", metavar="SUBSTRING", help="select cases by name")
    args = parser.parse_args()
    if args.record and (args.backend != "tensorflow" or args.k):
        parser.error("--record needs --backend tensorflow and takes no -k")
    cases = {name: fn for name, fn in load_cases(args.cases).items() if args.k in name}
    if not cases:
        parser.error("no case selected")
    path = args.cases / "expected.json"
    d = backends.BACKENDS[args.backend]()
    if args.record:
        failed = record(cases, d, path)
    else:
        failed = compare(cases, d, json.loads(path.read_text()))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
