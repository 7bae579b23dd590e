#!/usr/bin/env python3
"""Run check-fusion-abi from a checkout, without installing the package."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from pytest_fusionscope.cli.abi_gate import main

    sys.exit(main())
