"""The part of TVM's RPC that needs no TVM: finding devices, and being one."""
