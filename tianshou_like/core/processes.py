"""Starting a process so that it cannot hang on the threads that a fork leaves behind."""

import threading
from concurrent.futures import Future
from multiprocessing.process import BaseProcess


def start_process(process: BaseProcess) -> None:
    """Call `process.start` on a new thread.

    OpenMP keeps a pool for each thread that has used it. A forked copy of that thread would wait forever
    for the pool's threads, which do not exist in the child. A new thread has no pool.
    """
    started: Future[None] = Future()

    def start() -> None:
        try:
            process.start()
            started.set_result(None)
        except BaseException as error:
            started.set_exception(error)

    thread = threading.Thread(target=start)
    thread.start()
    thread.join()
    started.result()
