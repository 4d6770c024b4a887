"""The back end of native CPU kernels. The arithmetic is in native/."""
