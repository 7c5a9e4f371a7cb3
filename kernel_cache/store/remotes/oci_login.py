"""Logging in to an image registry with what `docker login` has saved, which Docker's own library reads."""

import re
from base64 import b64encode
from urllib.request import parse_http_list, parse_keqv_list

import requests
from docker import auth

from kernel_cache.errors import RemoteError
from kernel_cache.store.remotes.retries import BUSY_STATUSES, BusyError


class Login:
    """Answers a registry's challenges. `header` is the value of Authorization, once there has been a challenge."""

    def __init__(self, host: str, scope: str, session: requests.Session, timeout: float) -> None:
        self._host, self._scope, self._session, self._timeout = host, scope, session, timeout
        self._has_credentials = False
        self.header: str | None = None
        self.secrets: list[str] = []

    def answer(self, challenge: str) -> None:
        """The credentials are read anew for each challenge, since a helper's may have run out."""
        saved = auth.load_config().resolve_authconfig(self._host) or {}
        saved = {name.lower(): value for name, value in saved.items()}  # a helper's come with capitals
        user, password, identity = (saved.get(name) or "" for name in ("username", "password", "identitytoken"))
        self._has_credentials = bool(user or identity)
        pair = b64encode(f"{user}:{password}".encode()).decode()
        self.secrets += [password, identity, pair]
        basic = f"Basic {pair}" if user else None
        scheme, _, details = challenge.partition(" ")
        if scheme.lower() == "bearer":
            token = self._token(parse_keqv_list(parse_http_list(details)), basic, identity)
            self.secrets.append(token)
            self.header = f"Bearer {token}"
        else:
            self.header = basic

    def refusal(self, words: str) -> RemoteError:
        if self._has_credentials:
            return RemoteError(f"Docker's credentials for {self._host} were refused ({words})")
        return RemoteError(f"it needs a login ({words}), and Docker has none saved; run: docker login {self._host}")

    def _token(self, challenge: dict[str, str], basic: str | None, identity: str) -> str:
        realm, asked = challenge.get("realm", ""), {"service": challenge.get("service"), "scope": self._scope}
        if identity:
            asked |= {"grant_type": "refresh_token", "refresh_token": identity, "client_id": "kcache"}
            answer = self._session.post(realm, asked, timeout=self._timeout, allow_redirects=False)
        else:
            answer = self._session.get(realm, params=asked, headers={"Authorization": basic}, timeout=self._timeout)
        words = f"HTTP status {answer.status_code} from its token server"
        if answer.status_code in BUSY_STATUSES:
            raise BusyError(words, answer.headers.get("Retry-After", ""))
        if answer.status_code != 200:
            raise self.refusal(words)
        token = answer.json().get("token") or answer.json().get("access_token")
        if not (isinstance(token, str) and re.fullmatch("[!-~]+", token)):
            raise RemoteError("its token server gave no token")
        return token
