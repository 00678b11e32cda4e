"""What no test has proved of a model is tried in llama.cpp before any work, or else refused."""

from pathlib import Path

from pipeline.models.model import Model
from pipeline.support.console import log
from pipeline.support.errors import MismatchError, UserError
from pipeline.targets.llamacpp import accounting
from pipeline.targets.llamacpp.programs import INSTALL
from pipeline.targets.llamacpp.proof import LONG, prove, prover
from pipeline.targets.llamacpp.template import Template
from pipeline.targets.stored import Outputs


class Trial:
    def __init__(self, model: Model) -> None:
        assert model.checkpoint
        self._model, self._class = model, type(model.module).__name__
        self._template: Path | None = None
        # The config of a GGUF source is already that of the model that llama.cpp runs.
        unproved = [] if model.checkpoint.gguf else accounting.unproved_settings(model)
        # No short row can show a long window, and within it the window makes no difference.
        self.context = accounting.window_to_keep_within(model, unproved)
        self.doubts: list[str] = []
        self._doubt([setting for setting in unproved if setting != accounting.WINDOW])

    def account_for(self, template: Template) -> None:
        self._template = template.path
        self._doubt(accounting.unplaced_tensors(self._model, template))

    def _doubt(self, doubts: list[str]) -> None:
        self.doubts += doubts
        if doubts and not prover(self._class):
            raise UserError(
                f"llama.cpp is not proved to follow {self._model.name} in {', '.join(doubts)}. "
                f"Install it (`{INSTALL}`), so that the model is tried in it before any work. Or "
                "use target=native."
            )

    def run(self, original: Outputs) -> None:
        if not (self.doubts and self._template):
            return
        doubts = ", ".join(self.doubts)
        log.info(f"template: trying {doubts} in llama.cpp")
        try:
            prove(self._template, self._class, original, min(LONG, self.context or LONG))
        except MismatchError as error:
            raise UserError(f"llama.cpp fails {self._model.name} in {doubts}. {error}") from None
