"""Gradient compression: a byte budget on the wire, spent where it matters."""

from pipeline.gradients.analysis import Analysis, analyze, benchmark
from pipeline.gradients.base import Compressor, Packet
from pipeline.gradients.feedback import ErrorFeedback
from pipeline.gradients.hook import HookState, attach, compression_hook
from pipeline.gradients.registry import COMPRESSORS, compressor
from pipeline.gradients.statistics import Statistics

__all__ = [
    "COMPRESSORS",
    "Analysis",
    "Compressor",
    "ErrorFeedback",
    "HookState",
    "Packet",
    "Statistics",
    "analyze",
    "attach",
    "benchmark",
    "compression_hook",
    "compressor",
]
