"""A 3x3 convolution of stride 1 with up to four times fewer multiplications.

The image is cut into overlapping patches. Once transformed, each position in a patch is one
matrix product over the channels, whose rows are the patches.
"""
