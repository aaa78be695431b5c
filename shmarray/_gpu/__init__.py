"""GPU memory, copies, pinning and release. Host code uses only `interface`."""
