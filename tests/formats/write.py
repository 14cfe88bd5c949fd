"""Write run directories in today's formats: `python -m tests.formats.write tests/formats/v2`.

Do so whenever a format's version goes up, and never touch the folders of earlier versions.
"""

import json
import sys
from pathlib import Path

import numpy as np

import tianshou_like as tl
from tests.training.helpers import train

RUNS = {"ppo": {}, "sac": {"prioritized": True}}


def main(folder):
    for algorithm, settings in RUNS.items():
        run, seen = Path(folder, algorithm), []
        result = train(
            algorithm, run, total_steps=100, hidden_sizes=(4,), callbacks=[seen.append], **settings
        )
        policy, steps = result.policy, seen[-1].collector.buffer.transitions()
        observations = np.random.default_rng(0).normal(size=(8, policy.codec.size))
        expected = {
            "observations": observations.tolist(),
            "actions": [policy.predict(obs).tolist() for obs in observations],
            "weight_sums": {
                name: float(w.sum(dtype=float)) for name, w in policy.get_state()["weights"].items()
            },
            "rewards": steps.rew.tolist(),
            "updates": result.updates,
            "returns": [record.return_mean for record in result.evaluations],
        }
        (run / ".lock").unlink()
        run.with_suffix(".json").write_text(json.dumps(expected) + "\n")
        assert tl.load_policy(run).env_steps == 100


if __name__ == "__main__":
    main(sys.argv[1])
