"""`python -m replicax`."""

import sys

from replicax.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
