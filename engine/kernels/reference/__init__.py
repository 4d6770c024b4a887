"""The kernels in plain torch: the tests' oracle, and the last resort where the native ones were not built."""
