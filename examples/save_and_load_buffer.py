"""Save collected steps as HDF5, read them back, and start training from them."""

import h5py

import tianshou_like as tl

envs = tl.make_envs("Pendulum-v1", num_envs=4, seed=0)
policy = tl.SACPolicy(envs.observation_space, envs.action_space, seed=0)
buffer = tl.CachedReplayBuffer(size=10_000, num_envs=4)
tl.Collector(policy, envs, buffer).collect(n_step=1000, random=True)
buffer.save_hdf5("pendulum.h5", compression="gzip")

loaded = tl.CachedReplayBuffer.load_hdf5("pendulum.h5")
print(f"{len(loaded)} steps, equal: {(loaded.transitions().obs == buffer.transitions().obs).all()}")

with h5py.File("pendulum.h5") as file:  # no code of this library is needed
    print("observations:", file["steps/obs"].shape)

result = tl.train("sac", "Pendulum-v1", total_steps=100, start_steps=0, warm_start="pendulum.h5")
print(f"{result.updates} updates from the first step on")
