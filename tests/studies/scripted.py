"""An env for `tune` whose evaluations follow a script."""

import errno
from pathlib import Path

from tests.cli.advice_envs import Lever


class Scripted(Lever):
    """Pays `first` in its first episode and `later` after that.

    While a file named "full" exists, it finds the disk full at step 50.
    """

    def __init__(self, first=4, later=4):
        super().__init__()
        self.first, self.later = first, later

    def step(self, action):
        self.steps += 1
        if self.steps == 50 and Path("full").exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        return 1, float(self.first if self.steps == 1 else self.later), True, False, {}
