"""Observations and actions as named arrays.

The codecs work from a space's JSON description and need only NumPy, so that training and the ONNX runtime share them.
``sb3_axiom.spaces.description`` converts Gymnasium's spaces to and from that form.
"""

from sb3_axiom.runtime.spaces.actions import ActionCodec
from sb3_axiom.runtime.spaces.budget import UNIT_BITS, Budget
from sb3_axiom.runtime.spaces.codebook import Codebook
from sb3_axiom.runtime.spaces.leaves import Description, Leaf
from sb3_axiom.runtime.spaces.observations import MASK_KEY, PLAIN_KEY, Arrays, ObservationCodec, by_name

__all__ = [
    "LAST_ACTION_KEY",
    "MASK_KEY",
    "PLAIN_KEY",
    "UNIT_BITS",
    "ActionCodec",
    "Arrays",
    "Budget",
    "ByLeaf",
    "Codebook",
    "Description",
    "Leaf",
    "ObservationCodec",
    "by_name",
]

#: Under this name a policy with ``memory`` or ``max_change`` sees its last parameters, and then 1 if there are none.
LAST_ACTION_KEY = "_last_action"


class ByLeaf(dict):
    """A batch's observations by leaf name. A network tells them by this from a Dict observation in SB3's form."""
