"""Storage formats. Each is a Scheme, which owns its bytes, its fitting and its decoding."""
