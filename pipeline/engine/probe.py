"""Time each kind of work on this machine, with random matrices of a model's width."""

import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.algorithms.linalg import add_gram, gram
from pipeline.algorithms.rounding import encode, gptq_feedback
from pipeline.formats.schemes import Encoded, Scheme
from pipeline.models.model import Model
from pipeline.models.products import fast_products
from pipeline.models.tasks import CausalLanguageModel
from pipeline.support.placement import Placement

_TOKENS, _WIDEST, _CLASSES, _ROWS = 1024, 2048, 16_384, 128
_ROUNDED_COLUMNS = 256  # which every scheme's blocks divide
_REPEATS = 3


@dataclass(frozen=True)
class Costs:
    """Seconds for one unit of each kind of work."""

    fast_product: float  # an operation of a matrix product, in the precision of calibration
    product: float  # the same in float32
    pointwise: float  # a value that goes through a norm, an activation and a sum
    logit: float  # of the original, compared with another
    gram: float  # an entry of x xᵀ, for one token
    factorization: float  # of a Hessian, for each unit of its width cubed
    rounding: float  # a weight
    storing: float  # a weight that is packed, unpacked and decoded


@torch.no_grad()
def measure_costs(model: Model, placement: Placement, scheme: Scheme) -> Costs:
    device, precision = placement.device, placement.precision
    generator = torch.Generator().manual_seed(0)
    width = min(_WIDEST, max(layer.cols for layer in model.layers))

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    def each(count: int, work: Callable[..., object], *given: object) -> float:
        """The first call may compile, so it does not count."""

        def finished() -> None:
            work(*given)
            torch.zeros((), device=device).item()  # waits for a GPU

        return statistics.median(timeit.repeat(finished, number=1, repeat=1 + _REPEATS)[1:]) / count

    x, weight, logits = normal(_TOKENS, width), normal(width, width), normal(64, _CLASSES)
    labels = torch.zeros(len(logits), dtype=torch.long, device=device)
    products = {}
    for kind in (precision, "fp32"):
        with fast_products(kind, device):
            held = weight.bfloat16() if kind == "bf16" else weight
            products[kind] = each(2 * _TOKENS * width**2, functional.linear, x, held, None)
    sample = normal(_ROWS, _ROUNDED_COLUMNS)
    feedback = gptq_feedback(gram(sample), 1, None, scheme.run_length)
    return Costs(
        fast_product=products[precision],
        product=products["fp32"],
        pointwise=each(x.numel(), lambda: x + functional.silu(functional.rms_norm(x, [width]))),
        logit=each(logits.numel(), CausalLanguageModel().compare, logits, logits.flip(0), labels),
        gram=each(_TOKENS * width**2, add_gram, torch.zeros_like(weight), x.to(placement.dtype)),
        factorization=each(width**3, gptq_feedback, gram(x), 1),
        rounding=each(sample.numel(), encode, sample, scheme, feedback),
        storing=each(sample.numel(), _stored, encode(sample, scheme, feedback)),
    )


def _stored(encoded: Encoded) -> Tensor:
    scheme = encoded.scheme
    return scheme.unpack(scheme.pack(encoded).cpu(), _ROWS, _ROUNDED_COLUMNS).decode()
