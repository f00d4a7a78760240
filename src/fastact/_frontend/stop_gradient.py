"""`fastact.stop_gradient`."""

from .definition import TracerBase


def stop_gradient[T](x: T, /) -> T:
    """Return x, through which no gradient propagates in the body of a fused function.

    Outside a body it returns x itself, so it does not detach a tensor.

    >>> @fa.fuse
    ... def round_straight_through(x):
    ...     return x + fa.stop_gradient(np.round(x) - x)
    >>> round_straight_through.value_and_grad(np.float32([0.3, 1.7]))
    (array([0., 2.], dtype=float32), array([1., 1.], dtype=float32))
    """
    if not isinstance(x, TracerBase):
        return x
    from .numpy_ops import trace_stop_gradient

    return trace_stop_gradient(x)  # type: ignore[no-any-return]
