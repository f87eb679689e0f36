"""The environment of our processes that compute: the server, and the probe that times it."""

import os

# Where Linux gives huge pages on request only, glibc now asks. A step reads every weight once, and
# with small pages much of its time goes to translating addresses.
_HUGE_PAGES = "glibc.malloc.hugetlb=1"


def computing_environment() -> dict[str, str]:
    """The user's own values win: of two equal tunables, glibc takes the last."""
    tunables = ":".join(filter(None, (_HUGE_PAGES, os.environ.get("GLIBC_TUNABLES"))))
    # numpy's idle BLAS threads would spin on the kernels' cores.
    return {"OPENBLAS_NUM_THREADS": "1", **os.environ, "GLIBC_TUNABLES": tunables}
