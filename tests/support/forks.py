"""A call in a forked child of the test's own process."""

import os
import traceback


def assert_true_in_a_child(call):
    """The child always exits, since one that raised into pytest would run the other tests too."""
    if not (pid := os.fork()):
        try:
            os._exit(0 if call() else 1)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
