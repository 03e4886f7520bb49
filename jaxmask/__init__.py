"""Masked losses, diversity metrics, sparse parameters and soft argmin for JAX."""

from jaxmask._core.forward_mode import with_jvp as with_jvp
from jaxmask._diversity import *  # noqa: F403
from jaxmask._information import *  # noqa: F403
from jaxmask._losses import *  # noqa: F403
from jaxmask._softarg import *  # noqa: F403
from jaxmask._sparse import *  # noqa: F403
