"""One level of Strassen's algorithm: seven products of halves, in place of eight.

The halves are the even and odd rows, the two halves of a slice of the depth, and two neighbouring
panels. The algorithm adds them to each other, so a large one would drown a small one. Powers of
two therefore bring each row of either side, and each column of the weights, to the same size.
"""
