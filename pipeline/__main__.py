"""`python -m pipeline`, which is also installed as `bitbudget`."""

from pipeline.cli.command import main

if __name__ == "__main__":
    main()
