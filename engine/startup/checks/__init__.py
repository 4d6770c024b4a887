"""The cases with which the self-check compares a GPU's kernels with the reference back end."""
