"""The two passes of torch's non-reentrant gradient checkpoint, which must save the same tensors.

Ours depend on what is fused, so the second pass has to decide as the first did. Once the passes are
linked, a small block can also spare torch most of its bookkeeping.
"""
