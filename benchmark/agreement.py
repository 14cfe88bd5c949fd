"""Give an algorithm the same weights, batch and noise as another library, and compare one update.

Run it through `make agreement`, which installs the other libraries.
"""

import argparse
import importlib
import pkgutil
import sys

import peer_updates
from timing.tables import table

TOLERANCE = 1e-2  # of a step; Adam's first step magnifies the rounding of gradients near 0


def main() -> int:
    """Print a Markdown table, and return 1 if an update differs."""
    known = [module.name for module in pkgutil.iter_modules(peer_updates.__path__)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=known, default=known)
    results = []
    for name in parser.parse_args().algorithms:
        results += importlib.import_module(f"peer_updates.{name}").compare()
    rows = [
        {
            "Algorithm": result.algorithm,
            "Peer": result.peer,
            "Difference / step": f"{result.difference:.1e}",
            "Deliberately different": result.deliberate,
        }
        for result in results
    ]
    print(table(rows))
    return 0 if all(result.difference <= TOLERANCE for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
