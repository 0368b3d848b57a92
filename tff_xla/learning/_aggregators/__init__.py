"""Ways to combine the clients' updates into one: means, clipping, privacy and more.

Read `aggregators.py` first: it defines `Aggregator`, and `mean` is the simplest one.
`clipping.py` and `privacy.py` add others. For privacy, `noise.py` has the state that
shows it through any wrapper, `leaks.py` checks that nothing avoids the noise,
`ledger.py` records what was released, and `accounting.py` turns that into ε.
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
