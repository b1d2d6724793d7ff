"""Explains an error in a method: the line that raised it, its likely cause, and the cure."""

import inspect
import re
from pathlib import Path

from jax import errors

from con2em_jax.base.errors import UserError
from con2em_jax.config import user_code
from con2em_jax.methods import find_method

_BY_TYPE: dict[type | tuple[type, ...], str] = {
    errors.TracerBoolConversionError: (
        "A Python `if`, `and`, `min` or `max` met a traced value, such as batch.step or a setting that is a float."
        " The step is compiled once, so choose with jnp.where, jnp.minimum or jnp.maximum."
    ),
    errors.NonConcreteBooleanIndexError: (
        "A mask as an index gives a shape that depends on the data. Multiply by the mask, and divide by its sum."
    ),
    errors.TracerArrayConversionError: "NumPy met a traced value. Use jax.numpy there.",
    (errors.ConcretizationTypeError, errors.TracerIntegerConversionError): (
        "Python needs a plain number there, and got a traced value. Compute with jax.numpy. A setting that fixes a"
        " shape or a loop needs a whole number as its default."
    ),
    errors.UnexpectedTracerError: "A traced value outlived its function. Return it in the state or the metrics.",
}
_BY_TEXT = {
    "only defined for scalar-output": "The loss must be one number. Take its mean.",
    r"unexpected keyword argument|missing \d+ required|positional arguments? but": (
        "A function has the wrong arguments. They are build(parts, and each setting by its name), and for minimise"
        " loss(params, state, batch, draws), init(key) and draw(key, batch)."
    ),
    "'NoneType' object (is not subscriptable|has no attribute)|tuple index out of range": (
        "If that is parts.pretrained, parts.views, parts.stage_widths or parts.teacher, ask for it with"
        " Method(keeps_pretrained=, views=, needs_stages=, needs_teacher=)."
    ),
    "shape|broadcast|dimension": (
        "Labels are [N, B], features [N, B, F], and batch.images is this device's share [N, b, H, W, C], which"
        " batch.whole joins. Take each size from an array or from parts, since the toy's are small and odd."
    ),
}
_RETURNS = (
    "This arose outside the file, so look at what its functions return. build gives a Rule, such as minimise's. For"
    " that, loss gives `loss, (state, metrics)` and init gives `params, state`, with dictionaries for metrics and"
    " params. A Rule's init gives a Learned, and its update `learned, metrics`."
)


def explain(error: Exception, name: str, cure: str = "") -> str:
    """Explains an error of the method `name`. A check gives a `cure` where it knows better than the error does."""
    if isinstance(error, UserError):
        return str(error)
    frame = user_code.last_line(error, _file_of(name))
    message = str(error).strip().partition("\n")[0]
    where = f"{Path(frame.filename).name}, line {frame.lineno}: {frame.line}" if frame else ""
    usual_cures = [advice for kind, advice in _BY_TYPE.items() if isinstance(error, kind)]
    usual_cures += [advice for pattern, advice in _BY_TEXT.items() if re.search(pattern, message)]
    cure = cure or next(iter(usual_cures), "" if frame else _RETURNS)
    return "\n".join(filter(None, [where, f"{type(error).__name__}: {message[:200]}", cure]))


def _file_of(name: str) -> Path:
    if user_code.is_file(name):
        return Path(name)
    build = find_method(name).build
    return Path(inspect.getfile(getattr(build, "func", build)))  # a variant, such as CDANN, is a partial function
