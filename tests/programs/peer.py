"""The other end of `support.Peer`."""

import ast
import pickle
import signal
import sys
from multiprocessing.reduction import ForkingPickler


def announce_when_queued():
    def watch(frame, event, result):
        if event == "return" and type(result).__name__ == "Queued":
            sys.setprofile(None)
            print((None, "queued"), flush=True)

    sys.setprofile(watch)


def evaluate(code):
    try:
        compiled = compile(code, "<peer>", "eval")
    except SyntaxError:
        compiled = compile(code, "<peer>", "exec")
    try:
        return None, eval(compiled, namespace)
    except BaseException as error:
        return f"{type(error).__name__}: {error}", None


if __name__ == "__main__":
    # A shell ignores it for background jobs, and a test run may be one.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    namespace = {"ForkingPickler": ForkingPickler, "pickle": pickle, "announce_when_queued": announce_when_queued}
    exec(sys.argv[1], namespace)
    for line in sys.stdin:
        print(repr(evaluate(ast.literal_eval(line))), flush=True)
