"""What the service, the compiler and the command share, and no client needs."""

import os

# Where PyTorch is installed, importing TVM would start CUDA, and no fork could then use the GPU.
os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")
