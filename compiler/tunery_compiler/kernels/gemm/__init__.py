"""The matrix product inside the dense, convolution, matmul and attention templates.

The right side is packed into panels of columns. A tile of rows times one panel is summed in
registers, by a microkernel. Tiles are grouped in blocks: a block visits every panel before the
next block starts.
"""
