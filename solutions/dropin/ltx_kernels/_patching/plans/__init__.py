"""Plans: what a block's forward launched in one call, replayed in later ones.

Our forwards decide everything anew on every call, which takes longer than a small block's kernels
run. A plan keeps the decisions. Unlike a CUDA graph it holds no memory and no address, so it is on
by default. In inference it is a program that C++ runs, and in training a tape. The files named
`stock_*` extend plans to diffusers' code: blocks for which we have no forward, and whatever our
forwards leave to it.
"""


class NoPlanError(Exception):
    """A replay of this call might not do what the forward does. The message says why."""
