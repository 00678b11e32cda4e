"""The five steps, as functions on plain values: calibrate, sensitivity, search, quantize, evaluate.

A step that takes a `Cache` leaves its finished parts there, and does not make again what it finds.
"""

from collections.abc import MutableMapping

from torch import Tensor

Cache = MutableMapping[str, dict[str, Tensor]]  # a dict, or a folder of the store
