"""One interface for every model that writes token by token: `protocol.Autoregressive`.

fairseq's `--user-dir` imports each file here whose name has no underscore before it, so those
import no optional library.
"""

import fairseq  # noqa: F401  # See `fairseq_ext.loading`.
