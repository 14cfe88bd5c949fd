"""Train on a batched torch simulator with rsl_rl's `VecEnv` interface, and a critic that sees more."""

import torch

import tianshou_like as tl


class Motors:
    """Coupled motors are to hold commanded speeds. Only the critic sees the load that each one drives."""

    num_actions, max_episode_length = 12, 100

    def __init__(self, num_envs, device="cpu", seed=0):
        self.num_envs, self.device, self.cfg = num_envs, device, {}
        self.generator = torch.Generator(device).manual_seed(seed)
        identity = torch.eye(self.num_actions, device=device)
        self.coupling = identity - 0.5 * identity.roll(1, 0)
        self.state = self.new_states(num_envs)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)

    def new_states(self, count):
        """For each motor its speed, its command, its last torque and its load."""
        shape = count, 4 * self.num_actions
        return 2 * torch.rand(shape, generator=self.generator, device=self.device) - 1

    def get_observations(self):
        return {"policy": self.state[:, : -self.num_actions], "critic": self.state}

    def step(self, actions):
        speed, command, _, load = self.state.chunk(4, 1)
        torque = actions.clamp(-2, 2)
        speed = 0.7 * speed + 0.5 * torque @ self.coupling - 0.1 * load
        error = (speed - command).square().mean(1)
        self.state = torch.cat([speed, command, torque, load], 1)
        self.episode_length_buf += 1

        # An env that ends is reset within the step, so its last observation goes in the extras.
        time_outs = self.episode_length_buf >= self.max_episode_length
        dones = time_outs | (error > 3)
        extras = {
            "time_outs": time_outs,
            "final_obs": self.get_observations(),
            "log": {"error": error.mean()},
        }
        self.state = self.state.index_put((dones,), self.new_states(int(dones.sum())))
        self.episode_length_buf[dones] = 0
        return self.get_observations(), (-error).exp(), dones, extras


if __name__ == "__main__":
    result = tl.train("ppo", Motors(256), total_steps=256 * 24 * 40, hidden_sizes=[64, 64])
    action = result.policy.predict({"policy": torch.zeros(36).numpy()})
    print(f"{len(action)} torques, return {result.evaluations[-1].return_mean:.0f} of at most 100")
