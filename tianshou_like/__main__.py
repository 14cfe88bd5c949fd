"""`python -m tianshou_like`."""

import sys

from tianshou_like.cli import main

if __name__ == "__main__":
    sys.exit(main())
