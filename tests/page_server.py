"""Runs the programs of the manual, each in a fork, so that they share the cost of the imports.

The arguments name the modules to import. Each line of input is a folder with a ``page.py``, whose
output goes to ``output.txt`` beside it. The answer is a line with the program's exit status.
"""

import importlib
import os
import runpy
import signal
import sys

SECONDS = 200

del sys.path[0]  # A folder of tests, such as triton, would pass for the library of its name.

for module in sys.argv[1:]:
    importlib.import_module(module)

for line in sys.stdin:
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    signal.alarm(SECONDS)
    os.chdir(line.removesuffix("\n"))
    with open(os.devnull) as nothing, open("output.txt", "w") as output:
        for descriptor, file in enumerate([nothing, output, output]):
            os.dup2(file.fileno(), descriptor)
    del sys.argv[1:]
    runpy.run_path(os.path.abspath("page.py"), run_name="__main__")
    break
