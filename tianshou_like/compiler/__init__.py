"""Records a torch method once, and replays it on the kernels. It knows no algorithm.

`trace` and `recorder` see each ATen operation of one call. `decompositions`, `lowering` and `emitter` turn
those into instructions, `plan` tidies them and gives them memory, and `replay` runs them. `recordings` keeps
them for the decorator in `method`, and `watch` notices when one has gone stale.
"""

from tianshou_like.compiler.arguments import Deferred
from tianshou_like.compiler.executor import Executor
from tianshou_like.compiler.method import compiled, live_number

__all__ = ["Deferred", "Executor", "compiled", "live_number"]
