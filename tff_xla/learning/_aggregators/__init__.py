"""Ways to combine the clients' updates into one: means, clipping, privacy and more.

Read `aggregators.py` first: it defines `Aggregator`, and `mean` is the simplest one.
`clipping.py` and `privacy.py` add others. `mechanisms.py` lets the training loop find
out that an aggregator is private, even when a user's code wraps it.
"""

from tff_xla.learning._aggregators.accounting import epsilon, noise_multiplier
from tff_xla.learning._aggregators.aggregators import (
    Aggregator,
    mean,
    median,
    quantize,
    trimmed_mean,
    zero_non_finite,
)
from tff_xla.learning._aggregators.clipping import adaptive_clip, clip
from tff_xla.learning._aggregators.privacy import private_ftrl, private_mean
