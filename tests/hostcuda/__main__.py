"""`python -m tests.hostcuda script.py ...` or `... -m module ...` runs it with the stand-in CUDA devices."""

import os
import runpy
import sys

from tests import hostcuda

if reason := hostcuda.why_unavailable():
    sys.exit(f"Cannot run: {reason}.")
hostcuda.activate()
os.environ["HOSTCUDA"] = "1"
if sys.argv[1] == "-m":
    sys.argv = sys.argv[2:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.argv = sys.argv[1:]
    sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
    runpy.run_path(sys.argv[0], run_name="__main__")
