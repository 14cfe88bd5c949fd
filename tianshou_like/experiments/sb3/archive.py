"""Reads the files of Stable-Baselines3 without it, and without running any code from their pickles."""

import io
import json
import pickle
import zipfile
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from tianshou_like.core.errors import FileFormatError, check_memory
from tianshou_like.core.files import PathLike, blaming
from tianshou_like.core.spaces import Array


class SavedModel(NamedTuple):
    """The contents of a model's zip.

    Args:
        data: Its attributes. One that is pickled is a dict with the text of its own attributes.
        weights: The state of its policy, and SAC's `log_ent_coef`.
    """

    data: dict[str, Any]
    weights: dict[str, Array]


class SavedMoments(NamedTuple):
    """One running mean and variance of a VecNormalize."""

    count: float  # type: ignore[assignment]
    mean: Array
    var: Array


class SavedNormalizer(NamedTuple):
    """A VecNormalize.

    Args:
        obs: The moments of the observations, by key; the key of a plain Box is None. Empty if that is off.
        returns: Those of the discounted rewards, or None if that is off.
        clip_obs: The largest normalised observation.
        epsilon: What is added to a variance.
    """

    obs: dict[str | None, SavedMoments]
    returns: SavedMoments | None
    clip_obs: float
    epsilon: float


def read_model(path: PathLike) -> SavedModel:
    """The model at `path`, to which ".zip" is added if need be, as Stable-Baselines3 does."""
    path = Path(path).expanduser()
    path = path if path.exists() else path.with_name(f"{path.name}.zip")
    with blaming(path):
        try:
            with zipfile.ZipFile(path) as archive:
                if not {"data", "policy.pth"} <= set(archive.namelist()):
                    raise FileFormatError(
                        "it is no model of Stable-Baselines3, as it lacks data or policy.pth"
                    )
                check_memory("unpacking it", sum(member.file_size for member in archive.infolist()))
                names = {"policy.pth", "pytorch_variables.pth"} & set(archive.namelist())
                tables = [
                    torch.load(io.BytesIO(archive.read(name)), "cpu", weights_only=True) for name in names
                ]
                data = dict(json.loads(archive.read("data")))
        except zipfile.BadZipFile as error:
            raise FileFormatError(f"it is no whole zip file, as model.save writes: {error}") from error
        except (pickle.UnpicklingError, EOFError):
            raise FileFormatError("its weights are damaged, or hold code, which is never run") from None
        weights = {name: x.detach().float().numpy() for table in tables for name, x in (table or {}).items()}
        return SavedModel(data, weights)


def read_normalizer(path: PathLike) -> SavedNormalizer:
    """The statistics in a file from `VecNormalize.save`."""
    with blaming(path), Path(path).expanduser().open("rb") as file:
        try:
            wrapper = _InertUnpickler(file).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise FileFormatError(f"it is no whole pickle, as VecNormalize.save writes: {error}") from error
        state = getattr(wrapper, "state", None)
        if not (isinstance(state, dict) and "clip_obs" in state):
            raise FileFormatError("it holds no VecNormalize")
        obs = state["obs_rms"] if state["norm_obs"] else {}
        by_key = {None: obs} if isinstance(obs, _Inert) and obs.state else obs
        return SavedNormalizer(
            {key: _moments(moments) for key, moments in by_key.items()},
            _moments(state["ret_rms"]) if state["norm_reward"] else None,
            float(_array(state["clip_obs"])),
            float(_array(state["epsilon"])),
        )


class _Inert(dict[Any, Any]):
    """Stands for every class and function that a pickle names, and only notes what it is given."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        """`__new__` has noted the arguments, as a pickle may skip this."""

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, items: Any) -> None:
        """A pickle fills any kind of list with this."""


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type(name, (_Inert,), {})


def _moments(saved: Any) -> SavedMoments:
    count, mean, var = (_array(saved.state[name]) for name in ("count", "mean", "var"))
    return SavedMoments(float(count), mean, var)


def _array(saved: Any) -> Array:
    """A number, or a NumPy scalar or array from the parts that its pickle lists."""
    if not isinstance(saved, _Inert):
        return np.asarray(saved, np.float64)
    if type(saved).__name__ == "scalar":
        (dtype, content), shape, is_fortran = saved.arguments, (), False
    elif type(saved).__name__ == "_frombuffer":
        content, dtype, shape, order = saved.arguments[:4]
        is_fortran = order == "F"
    else:
        _, shape, dtype, is_fortran, content = saved.state
    values = np.frombuffer(content, np.dtype(dtype.arguments[0]).newbyteorder(dtype.state[1]))
    return values.reshape(shape, order="F" if is_fortran else "C").astype(np.float64)
