"""Records a torch method once, and replays it on the kernels or on a GPU. It knows no algorithm.

`executor` decides how each call of a `method` runs. `recorder` writes a call's ATen operations on a `tape`,
while `reads` finds the Python state that it depends on, which a `watch` checks before each replay. For the
CPU, `lowering` turns the tape into instructions, `passes` tidies them, and `program` runs them. For a
GPU, `graph` captures the tape as a CUDA graph.
"""

from tianshou_like.compiler.arguments import Deferred
from tianshou_like.compiler.executor import Executor
from tianshou_like.compiler.method import compiled, live_number

__all__ = ["Deferred", "Executor", "compiled", "live_number"]
