"""Record a clumsy hand-written controller, and learn a better policy from its steps alone."""

import numpy as np

import tianshou_like as tl
from tianshou_like.data import describe

rng = np.random.default_rng(0)


def clumsy(obs):
    """Push the cart under the pole, but mostly at random."""
    if rng.random() < 0.7:
        return rng.integers(2)
    return int(obs[2] + 0.5 * obs[3] > 0)


with tl.make_envs("CartPole-v1", seed=0) as envs:
    dataset = tl.record_dataset(clumsy, envs, 10_000)
dataset.save_hdf5("clumsy.h5")
print(describe(dataset))

# The env is only evaluated on.
result = tl.train("cql", "CartPole-v1", dataset="clumsy.h5", total_updates=2000, eval_every=1000)
print(f"return {result.evaluations[-1].return_mean:.0f} after {result.updates} updates")
