"""Records a torch method once, and replays it on the kernels. It knows no algorithm.

`recorder` sees each ATen operation of one call. `decompositions` and `lowering` turn those into the
instructions of `code`, `plan` tidies them and gives them memory, and `replay` runs them. `method` is the
decorator, which keeps the recordings, and `watch` notices when one has gone stale.
"""

from tianshou_like.compiler.method import Compilable, Method, compiled, compiled_methods
from tianshou_like.compiler.watch import Watch, hook_tables

__all__ = ["Compilable", "Method", "Watch", "compiled", "compiled_methods", "hook_tables"]
