"""Prints the CPU seconds that Tianshou's SAC takes for a step of an env. Run it with the peers' Python."""

import sys
import time
import warnings

import torch
from contestant import WORK, tianshou

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    work = WORK["sac"]._replace(env=sys.argv[1])
    advance = tianshou("sac", work)
    advance(work.warm_up)
    start = time.process_time()
    advance(work.stretch)
    print((time.process_time() - start) / work.stretch)
