"""DataKind: what a task's examples are. A task names its kind, and the data is read by it."""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto

ROLES = "token_roles"  # in a batch of conversations: a `Role` for each token. No model is given it


class Role(IntEnum):
    """What a conversation's token counts towards."""

    PADDING = 0  # nothing
    REPEATED = 1  # nothing: an earlier conversation started alike
    CONTEXT = 2  # the statistics of the layers' inputs
    SCORED = 3  # those, and the loss


class Pairs(Enum):
    """What becomes of a row that has two texts."""

    JOINED = auto()  # into one text
    OPTIONAL = auto()  # the tokenizer gets both, or a lone text
    REQUIRED = auto()  # the tokenizer gets both, so a lone text is given a query
    APART = auto()  # each is an example, after one of the model's prompts


@dataclass(frozen=True)
class DataKind:
    name: str  # for people alone
    pairs: Pairs = Pairs.JOINED
    is_images: bool = False
    is_packed: bool = False  # the texts run on, with their answers, and are cut into rows
    has_answers: bool = False  # a row's label is a text that the model should write
    masks_tokens: bool = False  # the hidden ones are the labels
    tags_words: bool = False
    has_own_classes: bool = False  # the labels are the data's, and the model knows none of them

    @property
    def labels_tokens(self) -> bool:
        """Whether a row has a label for each token, and not one class."""
        return self.has_answers or self.masks_tokens or self.tags_words


RUNNING_TEXT = DataKind("causal-lm", is_packed=True)
ANSWERED_TEXTS = DataKind("seq2seq", has_answers=True)
MASKED_TEXTS = DataKind("masked-lm", masks_tokens=True)
LABELLED_TEXTS = DataKind("text-classification", Pairs.OPTIONAL)
TAGGED_WORDS = DataKind("token-classification", tags_words=True)
QUERIES = DataKind("reranking", Pairs.REQUIRED)
SENTENCES = DataKind("embedding", Pairs.APART, has_own_classes=True)
LABELLED_IMAGES = DataKind("image-classification", is_images=True)
