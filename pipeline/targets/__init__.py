"""One module a runtime: which schemes it takes, what its file costs, its writer and its reader."""
