"""`python -m pipeline.stages STAGE` is `bitbudget stage STAGE`."""

import sys

from pipeline import console
from pipeline.errors import exit_code_of
from pipeline.stages.dvc import main

if __name__ == "__main__":
    console.configure()
    sys.exit(exit_code_of(lambda: main(sys.argv[1:])))
