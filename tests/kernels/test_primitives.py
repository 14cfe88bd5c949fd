import numpy as np

from tianshou_like.kernels import optim
from tianshou_like.kernels.mlp import infer, make_nets


def test_the_fast_tanh_is_close_and_keeps_nan():
    identity = np.array([1, 0, 1, 0], np.float32)
    net = make_nets({"net": (identity, identity.copy(), np.array([1, 1, 1]), True)}, 64)["net"]
    x = np.concatenate([np.linspace(-12, 12, 200_001), [1e30, -1e30, 1e-20, np.nan]]).astype(np.float32)
    np.testing.assert_allclose(infer(net, x[:, None])[:, 0], np.tanh(x.astype(np.float64)), rtol=0, atol=5e-7)


def test_idle_moments_reach_zero_without_becoming_denormal():
    vectors = np.zeros((4, 16), np.float32)
    vectors[2:] = 1e-29
    opt = optim.Opt(vectors, np.zeros(1, np.int64), optim.ADAM, 1e-8, np.inf)
    for _ in range(2400):
        optim.step(opt, 1e-3, np.float32(0))
        assert ((vectors[2:] == 0) | (vectors[2:] >= np.finfo(np.float32).tiny)).all()
    assert (vectors[2:] == 0).all()
