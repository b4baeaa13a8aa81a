"""As on a CPU user's machine. transformers imports PyTorch wherever it finds it, which is slow."""

import sys

sys.modules["torch"] = None
