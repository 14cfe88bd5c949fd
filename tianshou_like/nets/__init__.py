"""Torch building blocks: networks, distributions and optimisers."""

from tianshou_like.nets.cnn import CNN
from tianshou_like.nets.distributions import (
    categorical,
    categorical_kl,
    gaussian,
    gaussian_kl,
    log_softmaxes,
    mean_and_log_std,
    sample_categorical,
    squashed_gaussian,
)
from tianshou_like.nets.embeddings import Embeddings, WithEmbeddings
from tianshou_like.nets.mlp import ACTIVATIONS, MLP, NORMS, Encoded, join_rows
from tianshou_like.nets.modules import acting, dropout_on, frozen_copy, seeded, training_mode
from tianshou_like.nets.noisy import NoisyLinear, make_noisy, noise_size, perturbed
from tianshou_like.nets.normalize import BatchRenorm
from tianshou_like.nets.optim import Optimizer

__all__ = [
    "ACTIVATIONS",
    "CNN",
    "MLP",
    "NORMS",
    "BatchRenorm",
    "Embeddings",
    "Encoded",
    "NoisyLinear",
    "Optimizer",
    "WithEmbeddings",
    "acting",
    "categorical",
    "categorical_kl",
    "dropout_on",
    "frozen_copy",
    "gaussian",
    "gaussian_kl",
    "join_rows",
    "log_softmaxes",
    "make_noisy",
    "mean_and_log_std",
    "noise_size",
    "perturbed",
    "sample_categorical",
    "seeded",
    "squashed_gaussian",
    "training_mode",
]
