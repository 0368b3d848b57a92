"""Turns a user's loss and weights into what the algorithms train.

Read `model.py` first. The modules named after Flax, Keras, Equinox and PyTorch adapt
those. `finiteness.py` warns of a loss that is no longer finite.
"""

from tff_xla.learning._models.equinox_modules import from_equinox
from tff_xla.learning._models.flax_modules import from_linen, from_nnx
from tff_xla.learning._models.keras_models import from_keras
from tff_xla.learning._models.model import Model
from tff_xla.learning._models.torch_modules import from_torch
