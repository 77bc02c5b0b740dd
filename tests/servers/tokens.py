"""An OAuth 2 token server, from which google-auth's credentials get their access tokens."""

import json
import uuid
from urllib.parse import parse_qsl

REFRESH_TOKEN = "testing-refresh-token"


class Tokens:
    def __init__(self):
        self.valid = set()  # The access tokens that have been issued. Clearing it revokes them.

    def options(self, url):
        """The keywords of google.oauth2.credentials.Credentials."""
        return {"refresh_token": REFRESH_TOKEN, "token_uri": f"{url}/token", "client_id": "id", "client_secret": "pw"}

    def describe(self, request):
        return "token", ""

    def error(self, status, request):
        return status, {"Content-Type": "text/html"}, b"<html>The server is busy.</html>"

    def answer(self, request):
        if dict(parse_qsl(request.body.decode())).get("refresh_token") != REFRESH_TOKEN:
            return 400, {}, json.dumps({"error": "invalid_grant", "error_description": "Bad Request"}).encode()
        self.valid.add(token := uuid.uuid4().hex)
        return 200, {}, json.dumps({"access_token": token, "expires_in": 3600}).encode()
