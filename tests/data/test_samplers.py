"""A buffer with a sampler of the user's own."""

import io

import h5py
import numpy as np
import pytest

from tests.data.steps import assert_same, counting, make, seen
from tianshou_like import UsageError
from tianshou_like.data import CachedReplayBuffer, Sampler


class Calls(Sampler):
    def __init__(self, function):
        self.function = function

    def sample(self, view, batch_size):
        return self.function(view)


class InTurn(Sampler):
    position = 0

    def sample(self, view, batch_size):
        self.position += batch_size
        return view.read(view.rows_at(np.arange(self.position - batch_size, self.position) % len(view)))

    def get_state(self):
        return {"position": self.position}

    def set_state(self, state):
        self.position = state["position"]


def filled(**options):
    buffer = make(6, cache_size=4, **options)
    buffer.add(counting(0, 10))
    return buffer


@pytest.mark.parametrize("options", [{}, {"prioritized": True}, {"frame_stack": 2}])
@pytest.mark.parametrize("keywords", [{"reward_clip": 5}, {"n_step": 3, "gamma": 0.5, "beta": 0.5}])
def test_the_base_sampler_gives_what_no_sampler_gives(options, keywords):
    assert_same(
        filled(sampler=Sampler(), **options).sample(30, **keywords), filled(**options).sample(30, **keywords)
    )


def test_chosen_rows_come_with_their_sums():
    batch = filled(sampler=InTurn()).sample(8, n_step=2, gamma=0.5)
    assert seen(batch) == [2, 3, 4, 5, 6, 7, 8, 9]
    assert batch.rew.tolist() == [3.5, 5, 6.5, 8, 9.5, 11, 12.5, 9]


def test_a_sampler_can_be_taken_away_and_a_resized_copy_keeps_it():
    buffer = filled(sampler=InTurn())
    assert seen(buffer.resized(3).sample(3)) == [7, 8, 9]
    assert buffer.resized(sampler=None).sampler is None
    buffer.sampler = None
    assert_same(buffer.sample(20), filled().sample(20))


def restore(target, source):
    with h5py.File(io.BytesIO(), "w") as file:
        source.write_to(file)
        target.restore_from(file)
    return target


def test_restoring_keeps_the_sampler_and_gives_it_the_saved_state():
    buffer = filled(sampler=InTurn())
    buffer.sample(3)
    assert seen(restore(make(sampler=InTurn()), buffer).sample(2)) == [5, 6]
    with pytest.warns(UserWarning, match="had the sampler InTurn, and this one has none"):
        restore(make(), buffer)


def test_restoring_keeps_the_arguments_of_a_subclass():
    class Noisy(CachedReplayBuffer):
        def __init__(self, *args, noise=0.0, **options):
            super().__init__(*args, **options)
            self.noise = noise

    restored = restore(Noisy(6, noise=0.5), filled())
    assert (restored.noise, len(restored)) == (0.5, 8)


def test_what_is_no_sampler_is_refused():
    with pytest.raises(UsageError, match=r"instance of tl\.Sampler"):
        make(sampler=InTurn)
    with pytest.raises(UsageError, match=r"instance of tl\.Sampler"):
        make().sampler = "hindsight"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda view: view.read([8]), "hold no step"),
        (lambda view: view.read([-1]), "hold no step"),
        (lambda view: view.shift([10**12], 1), "hold no step"),
        (lambda view: view.read([0.5]), "whole numbers"),
        (lambda view: view.read([[0]]), "one axis"),
        (lambda view: view.rows_at([8]), "from 0 to 7"),
        (lambda view: view.shift([0, 1], [1, 2, 3]), "for 2 rows"),
        (lambda view: view.take([0], "obs", "arm"), "no field"),
        (lambda view: view.read([0], rew=[[1], [1]], terminated=[[0], [0]]), "shape"),
        (lambda view: view.read([0], rew=[[1]]), "shape"),
        (lambda view: None, "must return a Batch"),
        (lambda view: counting(0, 2), "lacks 'discount'"),
    ],
)
def test_a_samplers_mistakes_are_named(function, message):
    with pytest.raises(UsageError, match=message):
        filled(sampler=Calls(function)).sample(2, gamma=0.9)


def test_priorities_are_not_passed_over_in_silence():
    with pytest.raises(UsageError, match="rows of the latest draw"):
        filled(sampler=InTurn(), prioritized=True).sample(2)
