"""The attention layer, its masks and its kernels."""
