"""`python -m pytest_fusionscope` is the `fusionscope` command."""

import sys

from pytest_fusionscope.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
