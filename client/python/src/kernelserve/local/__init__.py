"""The client of `connect("local")`, which runs the kernels in this process."""
