"""What every drafter needs to decide how long a draft is worth making."""

from config.settings import Settings

_MOST_DRAFTS = 8
_FREE_ROWS = 10  # reading the weights takes about as long as the arithmetic of this many rows
_OVERHEAD = 0.1  # of any draft, as a share of a step
_PRIOR_WEIGHT = 3.0  # the prior counts as this many guesses
_DECAY = 0.9  # of the earlier guesses' weight, at each update


def most_drafts(settings: Settings) -> int:
    """The longest draft, which is also how far a sequence may have to roll back."""
    if settings.speculative == "off":
        return 0
    return _MOST_DRAFTS if settings.speculative_tokens == "auto" else settings.speculative_tokens


def break_even(sequences: int) -> float:
    """The chance of acceptance at which one more row pays. In a full batch it takes the place of a certain token."""
    return _OVERHEAD + (1 - _OVERHEAD) * sequences / (sequences + _FREE_ROWS)


class Acceptance:
    """The recent share of guesses that were right. With no news it drifts back to the prior."""

    __slots__ = ("_decay", "_prior", "_right", "_tried")

    def __init__(self, prior: float, decay: float = _DECAY) -> None:
        self._prior = prior
        self._decay = decay
        self._right = self._tried = 0.0

    @property
    def rate(self) -> float:
        return (self._right + self._prior * _PRIOR_WEIGHT) / (self._tried + _PRIOR_WEIGHT)

    def update(self, right: int, tried: int) -> None:
        """Takes in the outcome of one step: how many guesses were checked, and how many of them were right."""
        self._right = self._right * self._decay + right
        self._tried = self._tried * self._decay + tried
