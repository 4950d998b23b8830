"""How a call between parties fails."""

import grpc

Code = grpc.StatusCode


class Refused(Exception):
    """The callee said no. Its text is written for the peer, and is the only text that ever reaches one."""

    def __init__(self, code: Code, text: str) -> None:
        super().__init__(code, text)
        self.code, self.text = code, text

    def __str__(self) -> str:
        return self.text


class Unreachable(Exception):
    """The call did not get through, or broke off; it may be tried again."""


class Untrusted(Exception):
    """The callee's certificate is not the one that this party's kit trusts."""
