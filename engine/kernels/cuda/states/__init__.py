"""The layers that keep a rolling window or a recurrent state, on the GPU."""
