"""Answers in HTTP/1.1 a request that offers another protocol, as Java's client does by default."""

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class DecliningUpgrades(HttpToolsProtocol):
    """httptools skips an upgrade's body, so a new parser rereads the head without `Upgrade`."""

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        try:
            self._parse(memoryview(data))
        except (HttpParserError, HttpParserUpgrade):  # CONNECT is an upgrade without the header.
            self.send_400_response("this is not a valid HTTP/1.1 request")

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _parse(self, data: memoryview) -> None:
        while True:
            try:
                return self.parser.feed_data(data)
            except HttpParserUpgrade as stop:
                data, head = data[stop.args[0] :], self._plain_head()
            self.parser = HttpRequestParser(self)
            self.parser.feed_data(head)

    def _plain_head(self) -> bytes:
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        fields = b"".join(b"%s: %s\r\n" % each for each in self.headers if each[0] != b"upgrade")
        return b"%s %s HTTP/%s\r\n%s\r\n" % (method, self.url, version, fields)
