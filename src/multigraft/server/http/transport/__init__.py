"""Below ASGI: sockets, TLS, the limits on connections, and the process that serves them."""
