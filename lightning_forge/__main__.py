"""`python -m lightning_forge`, which is the `lightning-forge` command."""

import sys

from lightning_forge.cli import main

if __name__ == "__main__":
    sys.exit(main())
