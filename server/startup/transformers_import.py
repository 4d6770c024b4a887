"""Keeps transformers light in a front end."""

import os
import sys


def prepare_transformers(with_torch: bool) -> None:
    """Sets this process up for importing transformers, which must come later.

    transformers imports torch wherever it finds it, which would cost this process seconds and hundreds of MB.
    """
    if not with_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # or it says that PyTorch was not found
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the cores belong to the kernels
