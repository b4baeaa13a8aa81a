"""The parts of vLLM that are not here: programs may import them, and get an error on use."""
