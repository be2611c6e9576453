"""The operations of a layer, in two sets with the same methods: `TorchOps`, and `KernelOps` for a CPU.

A forward pass takes one of them from `choice.ops_for`.
"""
