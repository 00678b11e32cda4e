"""The matrices of a model that can be quantized."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from pipeline.quant.schemes import FloatScheme


@dataclass(frozen=True)
class Layer:
    """One weight matrix, seen as [rows, cols]: outputs by inputs, or tokens by width."""

    name: str  # of its module
    kind: str  # the name without its block's prefix, such as "mlp.up_proj"
    block: int | None
    rows: int
    cols: int
    original: FloatScheme  # how the source stores it
    transposed: bool = False  # the source stores [cols, rows], as GPT-2's Conv1D does
    lookup: bool = False  # the token embedding
    head: str | None = None  # the module that turns states into logits with this matrix

    @property
    def parameters(self) -> int:
        return self.rows * self.cols

    @property
    def modules(self) -> tuple[str, ...]:
        """Every module that uses the matrix: two for a tied embedding."""
        return (self.name, self.head) if self.head and self.lookup else (self.name,)

    @property
    def product(self) -> str | None:
        """The module that multiplies by the matrix. A mere lookup table has none."""
        return self.head if self.lookup else self.name

    def matches(self, pattern: str) -> bool:
        """Whether a glob matches a run of whole dotted parts of the layer's name."""
        globs = pattern.split(".")
        names = [f"{module}.weight".split(".") for module in self.modules]
        return any(
            all(map(fnmatchcase, parts[start : start + len(globs)], globs))
            for parts in names
            for start in range(len(parts) - len(globs) + 1)
        )
