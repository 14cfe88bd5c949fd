"""Hindsight, and the moves that it is made of, against plain lists on random histories."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from tests.data.test_model import Model, reloaded
from tianshou_like import Column
from tianshou_like.data import Batch, CachedReplayBuffer, Hindsight, Sampler

GAMMA, CLIP, ROWS, RELABELLED = 0.5, 20, 40, 30
GOAL = Box(-np.inf, np.inf, (1,))
SPACES = {
    "observation_space": Dict({"achieved_goal": GOAL, "desired_goal": GOAL}),
    "action_space": Discrete(10_000),
}


def compute_reward(achieved, desired, info):
    return info["bonus"] - abs(achieved - desired)[..., 0]


def compute_terminated(achieved, desired, info):
    return (achieved == desired)[..., 0]


# A frame's number is its achieved goal, so a new goal says which step it came from.
def own_goal(frame):
    return frame if frame % 4 == 1 else -1


def reward(step, goal):
    return step.number % 3 - abs(step.frame_next - goal)


def loses_life(step):
    return step.number % 11 == 0


def as_batch(step):
    def observation(frame):
        return {"achieved_goal": [[frame]], "desired_goal": [[own_goal(frame)]]}

    return Batch(
        obs=observation(step.frames[-1]),
        obs_next=observation(step.frame_next),
        act=[step.number],
        rew=[reward(step, own_goal(step.frame_next))],
        terminated=[step.end == "terminated"],
        truncated=[step.end == "truncated"],
        last=[step.end == "last"],
        life_lost=[loses_life(step)],
        info={"bonus": [step.number % 3]},
        env_id=[step.env],
    )


def stored_episodes(model):
    """For each step's number, the stored steps of its episode."""
    episodes, episode = {}, []
    for step in model.steps():
        episode = episode if episode and episode[-1].successor is step else []
        episode.append(step)
        episodes[step.number] = episode
    return episodes


def histories(seed, **options):
    """A buffer and its model after each of some random changes."""
    rng = np.random.default_rng(seed)
    size, num_envs, cache_size = rng.integers(1, [30, 4, 9]).tolist()
    options |= {"columns": {"life_lost": Column((), "bool")}, "info_keys": ["bonus"]}
    buffer = CachedReplayBuffer(size, num_envs, cache_size=cache_size, seed=seed, **SPACES, **options)
    model = Model(size, num_envs, cache_size)
    for _ in range(8):
        for _ in range(rng.choice([1, 3, 10, 40])):
            end = rng.choice([None, "terminated", "truncated", "last"], p=[0.85, 0.09, 0.03, 0.03])
            buffer.add(as_batch(model.add(int(rng.integers(num_envs)), end, jump=rng.random() < 0.1)))
        change = rng.choice([None, "cut", "clear", "reload"], p=[0.7, 0.1, 0.1, 0.1])
        if change == "cut":
            buffer.cut([0])
            model.cut(0)
        elif change == "clear":
            buffer.clear()
            model.clear()
        elif change == "reload":
            buffer = reloaded(buffer)
        if model.steps():
            yield buffer, model


def expected_row(step, goal, n_step, stack):
    """What a sample should hold for `step`; with a `goal` of None, under its own goals."""
    last, rew, discount = step, 0, 1
    for k in range(n_step):
        own = own_goal(last.frame_next)
        rew += discount * max(reward(last, own if goal is None else goal), -CLIP)
        discount *= GAMMA
        terminated = last.end == "terminated"
        if goal is not None:
            terminated = last.frame_next == goal or (terminated and last.frame_next != own)
        if terminated or loses_life(last):
            discount = 0
        if not discount or k == n_step - 1 or last.successor is None:
            break
        last = last.successor
    row = {"rew": rew, "discount": discount, "terminated": terminated, "truncated": last.end == "truncated"}
    for side, frames in (("obs", step.frames), ("obs_next", [*last.frames, last.frame_next])):
        frames = ([frames[0]] * stack + frames)[-stack:]
        row[side] = frames, [own_goal(frame) if goal is None else goal for frame in frames]
    return row


def actual_row(batch, i):
    row = {name: batch[name][i] for name in ("rew", "discount", "terminated", "truncated")}
    for side in ("obs", "obs_next"):
        row[side] = tuple(batch[side][key][i].ravel().tolist() for key in ("achieved_goal", "desired_goal"))
    return row


@pytest.mark.parametrize(
    ("options", "n_step"),
    [({}, 1), ({"prioritized": True}, 3), ({"store_obs_next": False}, 20), ({"frame_stack": 3}, 2)],
    ids=["plain", "prioritized", "frames-once", "stack-3"],
)
@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_hindsight_matches_a_model_of_plain_lists(strategy, options, n_step):
    sampler = Hindsight(compute_reward, compute_terminated, strategy=strategy, share=RELABELLED / ROWS)
    for seed in range(5):
        for buffer, model in histories(seed, **options):
            buffer.sampler = sampler
            episodes = stored_episodes(model)
            batch = buffer.sample(ROWS, n_step=n_step, gamma=GAMMA, reward_clip=CLIP)
            for i, number in enumerate(batch.act.tolist()):
                episode = episodes[number]
                place = [step.number for step in episode].index(number)
                goal = None
                if i < RELABELLED:
                    goal = batch.obs["desired_goal"][i].ravel()[0].item()
                    allowed = {"future": episode[place:], "final": episode[-1:], "episode": episode}[strategy]
                    assert goal in [step.frame_next for step in allowed]
                expected = expected_row(episode[place], goal, n_step, buffer.frame_stack)
                expected["rew"] = np.float32(expected["rew"])
                assert actual_row(batch, i) == expected


class Inspector(Sampler):
    def sample(self, view, batch_size):
        self.view = view
        return super().sample(view, batch_size)


def test_every_move_from_every_row_matches_the_model():
    inspector = Inspector()
    for seed in range(20):
        for buffer, model in histories(seed):
            buffer.sampler = inspector
            buffer.sample(1)
            view, by_number = inspector.view, stored_episodes(model)
            rows = view.rows_at(np.arange(len(view)))
            numbers = view.take(rows, "act").tolist()
            assert numbers == [step.number for steps in (model.main, *model.caches) for step in steps]
            for count in (0, 1, 7, 1000):
                newest = sorted(view.take(view.newest(count), "act").tolist())
                assert newest == sorted(number for number in numbers if number > model.count - count)
            episodes = [[step.number for step in by_number[number]] for number in numbers]
            places = [episode.index(number) for episode, number in zip(episodes, numbers)]
            assert view.steps_before(rows).tolist() == places
            assert view.steps_after(rows).tolist() == [len(e) - 1 - p for e, p in zip(episodes, places)]
            longest = max(map(len, episodes))
            for steps in range(-longest, longest + 1):
                expected = [e[min(max(p + steps, 0), len(e) - 1)] for e, p in zip(episodes, places)]
                assert view.take(view.shift(rows, steps), "act").tolist() == expected
