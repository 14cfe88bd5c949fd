"""Record the cases that no release has recorded yet. Only a release's own code may, so unpack that first:

    git archive COMMIT tianshou_like | tar -x -C FOLDER
    python -m tests.formats.write FOLDER COMMIT

This makes the folder tests/formats/COMMIT. Never change what an existing case expects to pass a test.
"""

import contextlib
import sys
import tarfile
import tempfile
from pathlib import Path

sys.path.insert(0, sys.argv[1])

import tianshou_like as tl
from tests.formats import records, stored_files, stored_runs, subclasses, updates
from tests.formats.records import HERE, golden


def on_both_backends(name, record):
    """`record("torch")`, the definition. Prints a line if the other backend comes near the tolerance."""
    wanted = record("torch")
    try:
        records.assert_matches(record("auto"), wanted, slack=0.2)
    except AssertionError as error:
        print(f"{name}: the release's two backends differ: {' '.join(str(error).split())[:200]}")
    return wanted


def new_updates(kind, cases):
    return {
        name: on_both_backends(name, lambda backend, case=case: updates.play(*case, backend))
        for name, case in cases.items()
        if name not in golden(kind)
    }


def archive(folder, release):
    with tarfile.open(HERE / release / f"{folder.name}.tar.xz", "x:xz") as file:
        file.add(folder, folder.name)


def from_archive(name, record):
    return on_both_backends(name, lambda backend: record(stored_runs.unpack(name, backend), backend))


def new_runs(release):
    found = {}
    for name in stored_runs.RUNS:
        if name not in golden("runs"):
            archive(stored_runs.store(name), release)
            stored = records.policy_record(stored_runs.load(Path(name), "torch"))
            found[name] = {"stored": stored, "resumed": from_archive(name, stored_runs.resume)}
    return found


def newly_opened(release):
    names = [name for name in stored_runs.RUNS if name not in golden("opened")]
    found = {name: from_archive(name, stored_runs.opened) for name in names}
    if "files" not in golden("opened"):
        archive(stored_files.store(), release)
        found["files"] = from_archive("files", stored_files.opened)
    return found


def main(release):
    (HERE / release).mkdir()
    kinds = {
        "runs": lambda: new_runs(release),
        "opened": lambda: newly_opened(release),
        "updates": lambda: new_updates("updates", updates.CASES),
        "subclasses": lambda: new_updates("subclasses", subclasses.CASES),
    }
    for kind, record in kinds.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            if found := record():
                records.write(release, kind, found)


if __name__ == "__main__":
    assert Path(tl.__file__).is_relative_to(sys.argv[1]), f"{sys.argv[1]} holds no tianshou_like"
    main(sys.argv[2])
