"""The five stages, and the store through which the command and DVC share their results."""
