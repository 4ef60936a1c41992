"""From TIR functions to machine code, and from that to a shared library."""
