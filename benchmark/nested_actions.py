"""PPO on a task with actions of all four kinds: the figures in docs/actions.md.

    python benchmark/nested_actions.py

For each seed it prints the last policy's share of the best return, and how far its ONNX model is from it.
"""

import argparse
import runpy
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import tianshou_like as tl
from tianshou_like.core.spaces import leaves
from tianshou_like.experiments.export import input_name

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "nested_actions.py"))


def export_error(policy: tl.Policy) -> float:
    """The largest difference between the model's actions and the policy's, over 1,000 steps of the env."""
    with tempfile.TemporaryDirectory() as folder:
        tl.export_onnx(policy, Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))
    with tl.make_envs(EXAMPLE["Orders"], seed=2000) as envs:
        steps = tl.record_dataset(policy, envs, 1000).transitions()
    feed = {input_name(leaf): leaf.pick(steps.obs) for leaf in leaves(policy.observation_space)}
    parts = leaves(policy.action_space)
    theirs = session.run([input_name(leaf, "action") for leaf in parts], feed | {"mask": steps.mask})
    ours = policy.predict_batch(steps.obs, mask=steps.mask)
    return max(float(abs(leaf.pick(ours) - array).max()) for leaf, array in zip(parts, theirs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    options, shares = (
        {"total_steps": 60_000, "eval_every": None, "progress": False, **EXAMPLE["SETTINGS"]},
        [],
    )
    for seed in parser.parse_args().seeds:
        policy = tl.train("ppo", EXAMPLE["Orders"], seed=seed, **options).policy
        shares.append(EXAMPLE["share_of_best"](policy))
        print(f"seed {seed}: {shares[-1]:.3f} on {policy.backend}, ONNX within {export_error(policy):.1e}")
    print(f"mean: {np.mean(shares):.3f}")


if __name__ == "__main__":
    main()
