"""Run programs as `python` would, each in a fork of an interpreter that has imported torch.

The fork ends through the interpreter's own shutdown, so exit codes, atexit and signals are real.
"""

import functools
import gc
import json
import os
import queue
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import types
from pathlib import Path

_idle = functools.cache(lambda preloaded: queue.SimpleQueue())


def run(arguments, cwd, env, timeout, preload=()):
    """As subprocess.run([sys.executable, *arguments], capture_output=True, text=True)."""
    modules = ("torch", "torch._dynamo", *preload)  # every optimizer imports Dynamo
    try:
        server = _idle(modules).get_nowait()
    except queue.Empty:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", f"exec(open({__file__!r}).read())", *modules]
        server = subprocess.Popen(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, **pipes)
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps([arguments, str(cwd or "."), env, folder]), file=server.stdin, flush=True)
        timer = threading.Timer(timeout, os.killpg, (int(server.stdout.readline()), signal.SIGKILL))
        timer.start()
        code = int(server.stdout.readline())
        timer.cancel()
        _idle(modules).put(server)
        printed = (Path(folder, name).read_text(errors="replace") for name in "12")
        return subprocess.CompletedProcess(arguments, code, *printed)


def _serve():
    """Returns only in a fork, with its request."""
    for module in sys.argv[1:]:
        __import__(module)
    # Else each fork spends half its time collecting, and so copying, what was imported. But Triton
    # prints a list of leaks if its objects outlive the last collection.
    if "triton" not in sys.modules:
        gc.freeze()
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            return json.loads(line)
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    os._exit(0)


def _become(arguments, cwd, env, folder):
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(os.open(Path(folder, str(stream)), os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.orig_argv = [sys.executable, *arguments]
    sys.path[1:1] = env["PYTHONPATH"].split(os.pathsep)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], os.getcwd()
        runpy._run_module_as_main(arguments[1])
    elif arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], vars(main))
    else:
        sys.argv, main.__file__ = arguments, os.path.abspath(arguments[0])
        sys.path[0] = os.path.dirname(main.__file__)
        exec(compile(Path(main.__file__).read_bytes(), main.__file__, "exec"), vars(main))


if __name__ == "__main__":
    _become(*_serve())
