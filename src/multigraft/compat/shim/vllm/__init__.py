"""multigraft under vLLM's name. Only `multigraft.compat.install` puts this on the path."""

import sys

from multigraft.compat.finder import VllmFinder

sys.meta_path.insert(0, VllmFinder())
VllmFinder().exec_module(sys.modules[__name__])
