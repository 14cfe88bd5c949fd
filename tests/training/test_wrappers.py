"""Wrappers with running statistics are refused before any work."""

import gymnasium as gym
import pytest
from gymnasium import wrappers

import tianshou_like as tl
from tests.training.helpers import compose, train


class Subclass(wrappers.NormalizeObservation):
    pass


def pole():
    return gym.make("CartPole-v1")


def hidden(wrapper):
    return lambda: wrappers.RecordEpisodeStatistics(wrapper(pole()))


@pytest.mark.parametrize(
    ("name", "advice"), [("NormalizeObservation", "normalize_obs"), ("NormalizeReward", "normalize_returns")]
)
def test_every_form_is_refused_with_advice_that_works(name, advice, tmp_path):
    single, vector = getattr(wrappers, name), getattr(wrappers.vector, name)
    forms = [
        {"wrappers": [f"gymnasium.wrappers:{name}"]},
        {"env": hidden(single), "workers": 1},
        {"env": [hidden(single)] * 3},
        {"test_env": hidden(single)},
        {"env": gym.vector.SyncVectorEnv([hidden(single)] * 3), "max_episode_steps": None},
        {"env": vector(gym.make_vec("CartPole-v1", 3)), "max_episode_steps": None},
    ]
    for form in forms:
        with pytest.raises(tl.UsageError, match=f"wrapped in {name}.*set {advice}=True"):
            train("ppo", tmp_path / "run", **{"test_env": pole} | form)
    assert not (tmp_path / "run").exists()
    assert train("ppo", total_steps=20, **{advice: True}).env_steps == 20


def test_a_trainer_refuses_a_subclass_and_takes_frozen_statistics():
    def frozen():
        env = Subclass(pole())
        env.update_running_mean = False
        return env

    with pytest.raises(tl.UsageError, match="normalize_obs"):
        compose(hidden(Subclass))
    with pytest.raises(tl.UsageError, match="normalize_returns"):
        compose(hidden(wrappers.NormalizeReward))
    assert compose(frozen).run(8).env_steps == 8


def test_one_wrapped_env_among_several_is_found():
    with pytest.raises(tl.UsageError, match="wrapped in NormalizeReward"):
        train("ppo", env=[pole, hidden(wrappers.NormalizeReward), pole], test_env=pole)
