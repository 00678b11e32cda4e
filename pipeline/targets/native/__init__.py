"""Our own format, which holds any model in any scheme."""
