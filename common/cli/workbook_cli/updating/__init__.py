"""Moves a checkout to a newer commit, and carries the learner's work along.

This package runs from the fetched commit, outside the checkout and its environment. So it imports
only the standard library and modules that promise the same, and it is told where the checkout is.
"""

from collections.abc import Mapping

#: The content of files, by their paths from the root of the checkout.
Files = Mapping[str, bytes]
