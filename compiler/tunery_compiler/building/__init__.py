"""From a prepared graph and its chosen kernels to the files of an artifact."""
