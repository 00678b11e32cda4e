"""BYTES COMMAND...: runs it with a cap on what it may allocate, and prints its resident peak.

A child starts with its parent's peak, so the parent has to be as small as this one.
"""

import resource
import subprocess
import sys

cap, *command = sys.argv[1:]
resource.setrlimit(resource.RLIMIT_DATA, (int(cap), int(cap)))
# The cap counts each thread's whole stack, though only the pages that it touches take memory.
resource.setrlimit(resource.RLIMIT_STACK, (2**20, 2**20))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
code = subprocess.run(command, stdin=subprocess.DEVNULL).returncode
print(1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(bool(code))
