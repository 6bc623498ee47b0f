"""Wall time and peak memory of `convexgraph demo`, imports and figure included."""

import subprocess
import sys
import tempfile

from benchmarks.common import print_table, timed

# The child reports its own peak. The kernel's count for children includes this process's at fork.
_SCRIPT = """
import atexit, pathlib, re
status = pathlib.Path("/proc/self/status")
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1]))
from convexgraph.cli import main
main()
"""


def report(seed: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", _SCRIPT, "demo", "-o", f"{folder}/demo.png"]
        seconds, output = timed(lambda: subprocess.check_output(command, text=True))
    *table, _, kibibytes = output.splitlines()
    print("", *table, sep="\n")
    print_table(
        ["Time", "Peak memory"], [[f"{seconds:.1f} s", f"{int(kibibytes) * 1.024e-6:.2f} GB"]]
    )
