"""Torch building blocks: networks, distributions and optimisers."""

from tianshou_like.nets.cnn import CNN
from tianshou_like.nets.distributions import (
    categorical,
    gaussian,
    log_softmaxes,
    mean_and_log_std,
    squashed_gaussian,
)
from tianshou_like.nets.divergences import categorical_kl, gaussian_kl
from tianshou_like.nets.embeddings import Embeddings, WithEmbeddings
from tianshou_like.nets.encoded import Encoded
from tianshou_like.nets.mlp import ACTIVATIONS, MLP
from tianshou_like.nets.modules import acting, frozen_copy, seeded, training_mode
from tianshou_like.nets.noisy import NoisyLinear, make_noisy, noise_size, perturbed
from tianshou_like.nets.optim import Optimizer
from tianshou_like.nets.renorm import BatchRenorm

__all__ = [
    "ACTIVATIONS",
    "CNN",
    "MLP",
    "BatchRenorm",
    "Embeddings",
    "Encoded",
    "NoisyLinear",
    "Optimizer",
    "WithEmbeddings",
    "acting",
    "categorical",
    "categorical_kl",
    "frozen_copy",
    "gaussian",
    "gaussian_kl",
    "log_softmaxes",
    "make_noisy",
    "mean_and_log_std",
    "noise_size",
    "perturbed",
    "seeded",
    "squashed_gaussian",
    "training_mode",
]
