"""The registry of the models that this process serves: one by default, and several with `--models`."""
