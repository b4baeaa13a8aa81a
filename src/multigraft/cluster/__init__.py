"""Several engines behind one address, on Ray Serve.

Nothing is imported here, because Ray reads its settings when it is first imported.
"""
