import logging

import pytest

from fairseq_ext.ops.unlikelihood import TRITON_LOSS


@pytest.fixture(autouse=True)
def fallbacks():
    """The warnings of fast paths that gave up. A test that expects some must take them out."""
    messages = []
    handler = logging.Handler()
    logger = logging.getLogger("fairseq_ext.gpu.guard")
    handler.emit = lambda record: messages.append(record.getMessage())
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)
    TRITON_LOSS.findings.clear()
    assert messages == []
