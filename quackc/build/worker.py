"""Compiling one variant. Importing this module imports the DSL, which forked workers then share."""

import os
from pathlib import Path

from quackc.build.audit import audit
from quackc.build.cache import Binary
from quackc.model.errors import QuackcError
from quackc.model.family import Variant

# The DSL reads these at import, and they would change cubins behind the cache's back.
for _name in [name for name in os.environ if name.startswith(("CUTE_DSL_", "CUTE_EXPERIMENTAL_DSL_"))]:
    del os.environ[_name]

try:
    from quackc.kernels.common import tracing
except RuntimeError as _error:  # as when the installed driver is too old for it
    raise QuackcError(f"The CuTe DSL cannot start: {_error}") from None


def build_binary(variant: Variant, scratch: Path) -> Binary:
    cubin = tracing.compile_variant(variant, scratch).cubin
    return Binary(cubin, audit(cubin, variant.id, variant.recipe, variant.target))
