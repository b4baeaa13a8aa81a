from pathlib import Path

# For a child process, whose Python then finds `sitecustomize` here.
WITHOUT_TORCH = {"PYTHONPATH": str(Path(__file__).parent)}
