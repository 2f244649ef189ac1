"""Tries random cases until the time is up: `make fuzz`, or `make fuzz ARGS="--seeds 12 40"`."""

import argparse
import faulthandler
import gc
import itertools
import os
import secrets
import sys
import time
import traceback
import warnings

# As in the tests, LLVM's optimizer is off: tiny arrays do not repay it.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ["JAX_PLATFORMS"] = "cpu"

import jax
from fuzz.random_cases import Case, check

import replicax as rx

HANG_SECONDS = 300
CASES_BETWEEN_CLEANUPS = 40  # Compiled programs would use up the process's memory mappings.


def search(seeds, seconds):
    """Checks the seeds in turn, and returns those that fail."""
    start, failed, tried = time.monotonic(), [], 0
    for seed in itertools.takewhile(lambda _: time.monotonic() - start < seconds, seeds):
        case = Case.of(seed)
        print(case, flush=True)  # First, so that a crash or a hang leaves its seed behind.
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            check(case)
        except Exception:
            failed.append(seed)
            traceback.print_exc(limit=-4, file=sys.stdout)
            print(f'FAILED. Reproduce it with: make fuzz ARGS="--seeds {seed}"', flush=True)
        tried += 1
        if tried % CASES_BETWEEN_CLEANUPS == 0:
            jax.clear_caches()
            gc.collect()
    faulthandler.cancel_dump_traceback_later()
    print(f"{tried} cases in {time.monotonic() - start:.0f} s. Failed seeds: {failed or 'none'}")
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="start no case after this long")
    parser.add_argument("--first", type=int, help="count up from this seed, not from a random one")
    parser.add_argument("--seeds", type=int, nargs="+", help="try only these")
    options = parser.parse_args()
    first = secrets.randbelow(10**9) if options.first is None else options.first
    faulthandler.enable()
    warnings.simplefilter("error", UserWarning)  # No case gives cause for one.
    rx.set_cpu_device_count(8)
    jax.config.update("jax_numpy_rank_promotion", "raise")
    return 1 if search(options.seeds or itertools.count(first), 60 * options.minutes) else 0


if __name__ == "__main__":
    sys.exit(main())
