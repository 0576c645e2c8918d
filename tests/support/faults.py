"""Builds that meet a fault at each of their file operations in turn. Run as a script: MODE MODEL OLD_BUNDLE FOLDER.

Each build is a fork of this process, which has traced the model but run nothing. It builds MODEL over a copy of
OLD_BUNDLE at FOLDER/N/bundle, and exits with 0 if it succeeded and 2 if it raised a `framekiln.Error`.

The sweep misses operations unless every build takes the same steps, so the store must already hold MODEL's passed
checks. The mode "kill" ignores them, and covers the steps of a first build.
"""

import errno
import itertools
import json
import os
import resource
import shutil
import signal
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch

import framekiln
from framekiln.aot.backends import inductor
from framekiln.aot.build import build, outline
from framekiln.aot.order import Order
from framekiln.artifacts import atomic

CHANGES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "ctypes.dlsym")
UNTOUCHED = 77  # the build ended before the operation that was to fail


def strike(mode, count, folder):
    """Arm the fault. Returns a function that says whether it has happened."""
    if mode == "limit":  # writes really fail, in native code too
        resource.setrlimit(resource.RLIMIT_FSIZE, (8**count, 8**count))
        return lambda: count < 9
    left = [count]

    def hook(event, arguments):
        grows = event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        ours = event != "open" or str(arguments[0]).startswith(str(folder))
        if ours and (grows or (mode != "full" and event in CHANGES)):
            left[0] -= 1
            if left[0] < 0 and mode == "full":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if left[0] < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    return lambda: left[0] < 0


def attempt(mode, count, model, output):
    struck = strike(mode, count, output.parent)
    try:
        build(model, output, device="cpu")
    except framekiln.Error:
        return 2
    except BaseException:
        traceback.print_exc()
        return 1
    return 0 if struck() else UNTOUCHED


def main(mode, model, old, folder):
    if mode == "kill-without-swap":  # as on a file system that cannot exchange two folders
        atomic._swap = lambda *_: False
    if mode == "kill":
        mock.patch("framekiln.aot.build.recall", return_value=None).start()
    torch.set_num_threads(1)
    toolchain = inductor.toolchain(torch.device("cpu"))
    inductor.toolchain = lambda _: toolchain
    outline(Order.check(model, Path(folder, "unused"), device="cpu"))  # spares each fork 2 s of imports and parsing
    statuses = []
    for count in itertools.count():
        output = shutil.copytree(old, Path(folder, str(count), "bundle"))
        if not (child := os.fork()):
            os._exit(attempt(mode, count, model, output))
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == UNTOUCHED:
            break
        statuses.append(status)
    print(json.dumps(statuses))


if __name__ == "__main__":
    main(*sys.argv[1:])
