"""A simulator's steps on their way into a buffer on its device. The CPU passes for a GPU by a double."""

import contextlib
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch

import tianshou_like as tl
from tests.compiler.graph_double import graphs_on_the_cpu, traffic
from tests.data.test_device import DEVICE, assert_equal_batches, file_of
from tests.envs import simulators
from tests.envs.simulators import IsaacStyle
from tests.policy.helpers import make, narrow
from tianshou_like.nets.store import TensorStore
from tianshou_like.policy import ALGORITHMS

pytestmark = pytest.mark.filterwarnings(
    "ignore:the running episodes were cut", "ignore:this run goes on without"
)
STYLES = ["IsaacStyle", "RecentIsaacStyle", "TensorVectorEnv", "MjlabStyle", "RslRlStyle", "RslRlWrapper"]


@pytest.fixture
def gpu():
    with graphs_on_the_cpu() if DEVICE == "cpu" else contextlib.nullcontext():
        yield


def collector_for(sim, name="sac", device=None, size=200, kind=tl.Collector, **settings):
    envs = tl.make_envs(sim, seed=0, action_bound=1.0)
    settings = {"device": DEVICE, "backend": "torch"} | settings
    policy = make(name, envs.observation_space, envs.action_space, **settings)
    return kind(policy, envs, tl.CachedReplayBuffer(size, envs.num_envs, device=device), seed=0)


@pytest.mark.parametrize(
    ("style", "name", "settings"),
    [
        *((style, "sac", {}) for style in STYLES),
        ("IsaacStyle", "ppo", {}),
        ("IsaacStyle", "ppo", {"recurrent": "gru"}),
        ("IsaacStyle", "flash_sac", {}),
        ("IsaacStyle", "td3", {"noise": "ou"}),
    ],
)
def test_it_stores_and_counts_what_the_way_over_the_host_does(style, name, settings, gpu):
    host, device = (
        collector_for(getattr(simulators, style)(device=DEVICE), name, place, 40, **settings)
        for place in (None, DEVICE)
    )
    for count, random in [(7, True), (1, False), (2, False), (93, False), (12, False)]:
        wanted, got = (each.collect(n_step=count, random=random) for each in (host, device))
        assert (got.n_step, got.n_episode) == (count, wanted.n_episode)
        np.testing.assert_equal([got.returns, got.lengths], [wanted.returns, wanted.lengths])
        assert_equal_batches(device.buffer.transitions(), host.buffer.transitions())
    assert device.env_steps == device.policy.env_steps == 115
    assert device.n_episode == host.n_episode > 10
    assert device.envs.metrics == host.envs.metrics
    assert file_of(device.buffer).getvalue() == file_of(host.buffer).getvalue()
    assert not device.envs.board.act.any()  # no action has been on the host


class Quiet(IsaacStyle):
    """Reads nothing from its device, and so keeps no lists."""

    def advance(self, action):
        self.state[:, 2:] += action
        self.episode_length_buf += 1
        self.extras["log"] = {"pace": action.mean()}
        return self.state[:, 2] > 1, self.episode_length_buf > 5


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_the_waits_of_a_rollout_do_not_grow_with_its_length(name, gpu, monkeypatch):
    collector = collector_for(Quiet(device=DEVICE), name, DEVICE, backend="fused")
    collector.collect(n_step=50)
    downloads, download = [], TensorStore.download
    monkeypatch.setattr(TensorStore, "download", lambda *args: downloads.append(1) or download(*args))
    for count in (10, 103):
        downloads.clear()
        waits = traffic(lambda count=count: collector.collect(n_step=count))["waits"]
        assert (waits, len(downloads)) == (0 if DEVICE == "cpu" else 2, 2 * 6)
    downloads.clear()
    assert traffic(lambda: collector.buffer.sample(8, n_step=3, gamma=0.9))["waits"] == len(downloads) == 0


@pytest.mark.parametrize("field", ["obs_next", "rew", "act"])
def test_a_nan_is_named_where_it_began_and_the_steps_before_it_are_stored(field, gpu):
    class Faulty(Quiet):
        def advance(self, action):
            assert action.isfinite().all()
            self.steps[0].append(None)
            if len(self.steps[0]) == 2 and field == "act":
                collector.policy.actor.requires_grad_(False).net.layers[-1].bias.fill_(torch.nan)
            elif len(self.steps[0]) == 3 and field != "act":
                (self.rew if field == "rew" else self.state[:, 1]).fill_(torch.nan)
            return [torch.zeros_like(flag) for flag in super().advance(action)]

    collector = collector_for(Faulty(device=DEVICE), device=DEVICE)
    with pytest.raises(tl.DivergenceError, match=rf"env 0, step 3: {field}\b.* holds nan"):
        collector.collect(n_step=30)
    assert len(collector.buffer) == collector.env_steps == collector.policy.env_steps == 10


def test_a_buffer_that_moves_to_the_host_links_no_step_to_an_older_observation(gpu):
    collector = collector_for(IsaacStyle(device=DEVICE, gives_final=True), device=DEVICE)
    collector.collect(n_step=12)
    collector.buffer.device = None
    collector.collect(n_step=12)
    assert len(collector.buffer) == 24
    for episode in collector.buffer.episodes():
        assert episode.obs["critic"][:, 0].tolist() == list(range(len(episode)))


class Own(tl.SACPolicy):
    pass


def test_what_cannot_be_served_is_refused_by_name():
    def refused(what):
        return pytest.raises(
            tl.UsageError, match=f"{what}.* needs a buffer on the host; leave out its device="
        )

    with refused("asynchronous"):
        collector_for(IsaacStyle(device=DEVICE), device=DEVICE, kind=tl.AsyncCollector)
    with refused("next step"):
        collector_for(gym.make_vec("CartPole-v1", 2), "dqn", DEVICE)
    with refused("Own does not declare takes_tensors"):
        collector_for(IsaacStyle(device=DEVICE), Own, DEVICE)
    collector = collector_for(
        IsaacStyle(device=DEVICE), type("Sure", (Own,), {"takes_tensors": True}), DEVICE
    )
    with refused("n_episode"):
        collector.collect(n_episode=1)
    collector.log_info(["success"])
    with refused("log_info"):
        collector.collect(n_step=1)


def run(name, folder, callbacks=(), **changes):
    """A short run, and the devices that its buffer was on."""
    cls, devices = ALGORITHMS.get(name, name), set()
    settings = {"total_steps": 60, "step_per_collect": 20, "batch_size": 10, "seed": 0, "device": DEVICE}
    settings |= {"eval_every": None, "progress": False, "checkpoint_every": 20} | narrow(cls, (8,))
    settings |= {} if cls.on_policy else {"start_steps": 20, "update_per_step": 0.1, "buffer_size": 30}
    callbacks = [*callbacks, lambda trainer: devices.add(trainer.collector.buffer.device)]
    result = tl.train(
        name, IsaacStyle(device=DEVICE), run_dir=folder, callbacks=callbacks, **settings | changes
    )
    return result.policy, {device and device.type for device in devices}


@pytest.mark.parametrize(
    "name", ["a2c", "crossq", "ddpg", "flash_sac", "ppo", "sac", "td3", "td7", "tqc", "trpo"]
)
def test_train_chooses_the_device_and_learns_what_it_does_from_the_host(name, gpu, tmp_path):
    got, devices = run(name, tmp_path / "device", optimizer_eps=1e-3)
    wanted, others = run(name, tmp_path / "host", optimizer_eps=1e-3, buffer=tl.CachedReplayBuffer)
    assert (devices, others) == ({DEVICE}, {None})
    for (key, value), other in zip(got.named_parameters(), wanted.parameters()):
        np.testing.assert_allclose(value.numpy(force=True), other.numpy(force=True), atol=1e-4, err_msg=key)


@pytest.mark.filterwarnings("ignore:an episode gave no info")
@pytest.mark.parametrize(
    ("name", "changes"),
    [(Own, {}), ("sac", {"frame_stack": 2}), ("sac", {"log_info": ["x"]}), ("sac", {"recurrent": "gru"})],
)
def test_train_chooses_the_host_for_what_needs_it(name, changes, gpu, tmp_path):
    assert run(name, tmp_path, **changes)[1] == {None}


def test_a_killed_run_resumes_with_its_buffer_there_or_on_a_machine_without_the_device(tmp_path):
    kept, resumed = [], {}

    def copy_as_a_kill_would_leave_it(trainer):
        if trainer.policy.env_steps == 40:
            kept.append(trainer.collector.buffer.resized(99, device=None).transitions())
        if trainer.policy.env_steps == 60:
            for name in ("there", "elsewhere"):
                shutil.copytree(tmp_path / "whole", tmp_path / name, dirs_exist_ok=True)

    def resume(name, device):
        def note(trainer):
            resumed[name] = trainer.collector.buffer

        assert (
            tl.resume(
                tmp_path / name, env=IsaacStyle(device=device), device=device, callbacks=[note]
            ).env_steps
            == 60
        )

    with graphs_on_the_cpu() if DEVICE == "cpu" else contextlib.nullcontext():
        run(
            "sac",
            tmp_path / "whole",
            [copy_as_a_kill_would_leave_it],
            buffer_size=99,
            n_step=3,
            prioritized=True,
        )
        resume("there", DEVICE)
    resume("elsewhere", "cpu")
    assert (resumed["there"].device.type, resumed["elsewhere"].device) == (DEVICE, None)
    for buffer in resumed.values():
        steps = buffer.resized(device=None).transitions()
        assert len(steps) == 60
        assert {*map(tuple, steps.act.tolist())} > {*map(tuple, kept[0].act.tolist())}
