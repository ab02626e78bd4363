"""What to tell someone whose tracked tensor was about to become a plain array or number."""


def escape_error(call: str, tracker: str) -> TypeError:
    """The error for a call that would cut a tracked tensor off from its gradient."""
    return TypeError(
        f"{call} got a tensor that {tracker} is tracking, and would silently lose its gradient. "
        "Keep it a tensor: gt.array([t, u]) for np.array([t, u]), t itself for np.asarray(t), "
        "np.sin(t) for math.sin(t), a @ t for a.dot(t), a = a + t for a += t, and "
        "a = gt.array(a).at[i].set(t) for a[i] = t. To leave the gradient behind on purpose, use "
        "t.numpy(), t.item() or gt.stop_gradient(t)."
    )
