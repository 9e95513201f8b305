"""The steps: each reads, calls the layers below, and writes. They are also exported by `crm_spark` itself."""

from typing import Any

import crm_spark


def __getattr__(name: str) -> Any:
    if name in crm_spark.__all__:
        return getattr(crm_spark, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
