"""bitbudget: the most faithful model that fits a budget. Run it with `python -m pipeline`."""

__version__ = "0.1.0"
