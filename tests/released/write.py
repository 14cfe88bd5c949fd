"""Record what release 0.1.0 does. Only its own code may write these files, so unpack that first:

    git archive c5a4ad4 tianshou_like | tar -x -C FOLDER
    python -m tests.released.write FOLDER [updates] [subclasses] [parts] [runs] [surface]

Add cases freely. Never change what an existing one expects in order to pass a test.
"""

import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, sys.argv[1])

from tianshou_like.policy.settings import keywords

import tianshou_like as tl
from tests.released import parts, records, stored_runs, subclasses, surface, updates


def agreed(name, torch_record, auto_record):
    """The torch record, which is the definition. The fused backend ignored `inputs` and `infer`."""
    try:
        records.assert_matches(auto_record, torch_record, slack=0.2)
    except AssertionError as error:
        print(f"{name}: the release's two backends differ: {' '.join(str(error).split())[:200]}")
    return torch_record


def played(cases):
    return {
        name: agreed(name, updates.play(*case, "torch"), updates.play(*case, "auto"))
        for name, case in cases.items()
    }


def write_updates(folder):
    records.write("updates", played(updates.CASES))


def write_subclasses(folder):
    records.write("subclasses", played(subclasses.CASES))
    trained = {name: subclasses.train_and_resume(name, folder / name) for name in subclasses.TRAINED}
    records.write("trained_subclasses", trained)


def write_parts(folder):
    records.write("parts", {name: parts.train_and_resume(name, folder / name) for name in parts.CASES})


def write_runs(folder):
    found = {}
    for name in stored_runs.RUNS:
        stored_runs.store(name, folder)
        stored = records.policy_record(tl.load_policy(folder / name))
        resumed = [stored_runs.resume(stored_runs.unpack(name, folder / b), b) for b in ("torch", "auto")]
        found[name] = {"stored": stored, "resumed": agreed(name, *resumed)}
    records.write("runs", found)


def write_surface(folder):
    exports = surface.exports()
    distinct = {exported: path for path, exported in reversed(exports.items())}
    found = {
        "exports": {path: distinct[exported] for path, exported in exports.items()},
        "signatures": {path: surface.describe(exported) for exported, path in distinct.items()},
        "keywords": {
            cls.__name__: {name: repr(parameter.default) for name, parameter in keywords(cls).items()}
            for cls, *_ in surface.POLICIES.values()
        },
        "policies": {name: surface.describe_policy(surface.build_policy(name)) for name in surface.POLICIES},
        "instances": {
            name: sorted(key for key in vars(instance) if key[0] != "_")
            for name, instance in surface.instances().items()
        },
        "commands": surface.commands(),
        "presets": {arguments: surface.preset(arguments) for arguments in surface.PRESETS},
    }
    records.write("surface", json.loads(json.dumps(found)))


if __name__ == "__main__":
    assert Path(tl.__file__).is_relative_to(sys.argv[1]), f"{sys.argv[1]} holds no tianshou_like"
    for part in sys.argv[2:] or ("updates", "subclasses", "parts", "runs", "surface"):
        with tempfile.TemporaryDirectory() as temporary:
            globals()[f"write_{part}"](Path(temporary))
