"""Fast, accurate activation functions for NumPy and CuPy.

Call an activation for f(x), `.grad` for f′(x) and `.backward` for dy·f′(x):

>>> x = np.float32([-1, 0, 2])
>>> fa.gelu(x)
array([-0.159,  0.   ,  1.954], dtype=float32)
>>> fa.gelu.grad(x)
array([-0.083,  0.5  ,  1.085], dtype=float32)
"""

from fastact_kernels.threads import get_num_threads, set_num_threads

from . import special
from ._frontend.stop_gradient import stop_gradient
from ._fuse import fuse
from ._openmax import OpenMax
from ._ops.exponential import celu, elu, exponential, selu, xielu
from ._ops.gated import geglu, glu, maxout, reglu, swiglu
from ._ops.lookup import get, names
from ._ops.losses import sigmoid_cross_entropy, softmax_cross_entropy
from ._ops.normalization import layer_norm, rms_norm
from ._ops.periodic import snake
from ._ops.piecewise import (
    hard_shrink,
    hard_sigmoid,
    hard_swish,
    hard_tanh,
    identity,
    leaky_relu,
    linear,
    prelu,
    relu,
    relu6,
    soft_shrink,
    sparse_plus,
    sparse_sigmoid,
    squared_relu,
    step,
    threshold,
)
from ._ops.self_gated import gelu, gelu_tanh, mish, silu, swish
from ._ops.sigmoidal import (
    log_sigmoid,
    sigmoid,
    softcap,
    softplus,
    softsign,
    squareplus,
    tanh,
    tanh_shrink,
)
from ._ops.softmax import log_softmax, logsumexp, softmax, sparsemax

__version__ = "0.4.0"
__all__ = [
    "OpenMax", "celu", "elu", "exponential", "fuse", "geglu", "gelu", "gelu_tanh", "get",
    "get_num_threads", "glu", "hard_shrink", "hard_sigmoid", "hard_swish", "hard_tanh", "identity",
    "layer_norm", "leaky_relu", "linear", "log_sigmoid", "log_softmax", "logsumexp", "maxout",
    "mish", "names", "prelu", "reglu", "relu", "relu6", "rms_norm", "selu", "set_num_threads",
    "sigmoid", "sigmoid_cross_entropy", "silu", "snake", "soft_shrink", "softcap", "softmax",
    "softmax_cross_entropy", "softplus", "softsign", "sparse_plus", "sparse_sigmoid", "sparsemax",
    "special", "squared_relu", "squareplus", "step", "stop_gradient", "swiglu", "swish", "tanh",
    "tanh_shrink",
    "threshold", "xielu",
]  # fmt: skip
