"""The buffer against a model made of plain lists, under random sequences of everything that changes it."""

import copy
import io
from dataclasses import dataclass

import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

from tianshou_like import Column
from tianshou_like.data import Batch, CachedReplayBuffer

GAMMA = 0.5
SPACE = Dict({"x": Box(-np.inf, np.inf, (2,), np.float64), "n": Discrete(100_000)})
SUMMED = {
    "columns": {"pair": Column((2,), "float64", summed=True)},
    "info_keys": {"cost": Column(summed=True)},
}


@dataclass(eq=False)
class Step:
    number: int
    env: int
    frames: list  # of its episode so far, with its own observation last
    frame_next: int
    end: str | None
    successor: "Step | None" = None
    priority: float = 1.0


class Model:
    def __init__(self, size, num_envs, cache_size):
        self.size, self.cache_size = size, cache_size
        self.main, self.caches = [], [[] for _ in range(num_envs)]
        self.running = [None] * num_envs
        self.count, self.top_priority = 0, 1.0

    def add(self, env, end, jump):
        """With `jump`, the observation is not the previous step's next one."""
        self.count += 1
        previous = self.running[env]
        frame = 2 * self.count if previous is None or jump else previous.frame_next
        frames = [*(previous.frames if previous else []), frame]
        step = Step(self.count, env, frames, 2 * self.count + 1, end, priority=self.top_priority)
        if previous:
            previous.successor = step
        if len(self.caches[env]) == self.cache_size:
            self.spill(env)
        self.caches[env].append(step)
        self.running[env] = step
        if end:
            self.cut(env)
        return step

    def spill(self, env):
        self.main, self.caches[env] = (self.main + self.caches[env])[-self.size :], []

    def cut(self, env):
        self.spill(env)
        self.running[env] = None

    def clear(self):
        self.main, self.caches, self.top_priority = [], [[] for _ in self.caches], 1.0

    def steps(self):
        stored = self.main + [step for cache in self.caches for step in cache]
        return sorted(stored, key=lambda step: (step.env, step.number))


def observations(frames):
    frames = np.array(frames, np.int64)
    return {"x": np.stack([frames, -frames], axis=-1).astype(np.float64), "n": frames}


def as_batch(steps):
    return Batch(
        obs=observations([step.frames[-1] for step in steps]),
        obs_next=observations([step.frame_next for step in steps]),
        act=np.array([step.number for step in steps]),
        rew=np.array([float(step.number) for step in steps]),
        terminated=np.array([step.end == "terminated" for step in steps]),
        truncated=np.array([step.end == "truncated" for step in steps]),
        last=np.array([step.end == "last" for step in steps]),
        env_id=np.array([step.env for step in steps]),
        pair=np.array([[step.number % 5, 1.0] for step in steps]),
        info={"cost": np.array([step.number % 7 for step in steps], np.float32)},
    )


def check_rows(batch, firsts, lasts, stack):
    def stacked(frames):
        return frames[-1] if stack == 1 else ([frames[0]] * stack + frames)[-stack:]

    assert batch.act.tolist() == [step.number for step in firsts]
    assert batch.terminated.tolist() == [step.end == "terminated" for step in lasts]
    assert batch.truncated.tolist() == [step.end == "truncated" for step in lasts]
    for obs, frames in (
        (batch.obs, [stacked(step.frames) for step in firsts]),
        (batch.obs_next, [stacked([*step.frames, step.frame_next]) for step in lasts]),
    ):
        assert obs["n"].tolist() == frames
        assert obs["x"].tolist() == observations(frames)["x"].tolist()


def check_transitions(buffer, steps):
    rows = buffer.transitions()
    assert len(buffer) == len(steps)
    check_rows(rows, steps, steps, buffer.frame_stack)
    assert rows.last.tolist() == [step.successor is None for step in steps]
    return rows


def check_sample(batch, model, stack):
    by_number = {step.number: step for step in model.steps()}
    firsts = [by_number[number] for number in batch.act.tolist()]
    chains = [[step] for step in firsts]
    for chain in chains:
        while len(chain) < 3 and chain[-1].successor:
            chain.append(chain[-1].successor)
    check_rows(batch, firsts, [chain[-1] for chain in chains], stack)
    assert batch.env_id.tolist() == [step.env for step in firsts]
    assert batch.rew.tolist() == [sum(GAMMA**k * step.number for k, step in enumerate(c)) for c in chains]
    assert batch.discount.tolist() == [0 if c[-1].end == "terminated" else GAMMA ** len(c) for c in chains]
    for sums, value in [
        (batch.pair[:, 0], lambda step: step.number % 5),
        (batch.pair[:, 1], lambda step: 1),
        (batch.info["cost"], lambda step: step.number % 7),
    ]:
        assert sums.tolist() == [sum(GAMMA**k * value(step) for k, step in enumerate(c)) for c in chains]
    if "weight" in batch:
        priorities = np.array([step.priority for step in firsts])
        np.testing.assert_allclose(batch.weight, priorities.min() / priorities, rtol=1e-5)
    return firsts


def reloaded(buffer):
    with h5py.File(io.BytesIO(), "w") as file:
        buffer.write_to(file)
        return CachedReplayBuffer.read_from(file)


ENDS = st.sampled_from([None] * 9 + ["terminated", "truncated", "last"])
ROWS = st.lists(
    st.tuples(st.integers(0, 2), ENDS, st.sampled_from([False] * 7 + [True])), min_size=1, max_size=9
)
OTHERS = st.sampled_from([None] * 4 + [0, 1, "cut all", "clear", "reload", "copy", "resize"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prioritized": True, "alpha": 1.0},
        {"store_obs_next": False, "obs_dtype": "float32"},
        {"frame_stack": 2},
        {"frame_stack": 4, "prioritized": True, "alpha": 1.0, "obs_dtype": "float32"},
    ],
    ids=["plain", "prioritized", "frames-once", "stack-2", "stack-4-prioritized"],
)
@settings(max_examples=50)
@given(
    size=st.integers(1, 14),
    num_envs=st.integers(1, 3),
    cache_size=st.integers(1, 6),
    script=st.lists(st.tuples(ROWS, OTHERS), min_size=4, max_size=14),
)
def test_the_buffer_matches_a_model_of_plain_lists(options, size, num_envs, cache_size, script):
    spaces = {"observation_space": SPACE, "action_space": Discrete(100_000)}
    options = options | SUMMED
    buffer = CachedReplayBuffer(size, num_envs, cache_size=cache_size, seed=0, **spaces, **options)
    never_saved = CachedReplayBuffer(size, num_envs, cache_size=cache_size, seed=0, **spaces, **options)
    model = Model(size, num_envs, cache_size)
    for rows, operation in script:
        for env in range(num_envs):  # a whole run that jumps continues no episode
            run = [row for row in rows if row[0] % num_envs == env]
            if len(run) > 1 and run[0][2] and run[-1][1] == "last" and model.running[env] in model.steps():
                model.cut(env)
        batch = as_batch([model.add(env % num_envs, end, jump) for env, end, jump in rows])
        for each in (buffer, never_saved):
            each.add(batch)
        if operation in (0, 1, "cut all"):
            env_ids = range(num_envs) if operation == "cut all" else [operation % num_envs]
            for env in env_ids:
                model.cut(env)
            for each in (buffer, never_saved):
                each.cut(None if operation == "cut all" else env_ids)
        elif operation == "clear":
            for each in (buffer, never_saved, model):
                each.clear()
            buffer = reloaded(buffer) if len(rows) % 2 else buffer
        elif operation == "reload":
            buffer = reloaded(buffer)
        elif operation == "copy":
            buffer = copy.deepcopy(buffer)
        elif operation == "resize":
            check_copies(buffer, model.steps(), len(rows))

        check_transitions(buffer, model.steps())
        if model.steps():
            sample, twin = (each.sample(12, n_step=3, gamma=GAMMA) for each in (buffer, never_saved))
            assert sample.act.tolist() == twin.act.tolist()
            drawn = check_sample(sample, model, buffer.frame_stack)
            if buffer.prioritized:
                errors = (sample.act + model.count) % 5 + 0.5
                buffer.update_priorities(sample, errors)
                never_saved.update_priorities(twin, errors)
                for step, error in zip(drawn, errors):
                    step.priority = error + 1e-6
                    model.top_priority = max(model.top_priority, step.priority)


def check_copies(buffer, steps, size):
    other = buffer.resized(len(steps))
    other.clear()
    other.add(buffer.transitions())
    check_transitions(reloaded(other), steps)

    newest = sorted(steps, key=lambda step: step.number)[-size:]

    def episode_end(step):
        return episode_end(step.successor) if step.successor else step.number

    check_transitions(buffer.resized(size, num_envs=1), sorted(newest, key=episode_end))
