"""Where the server listens, and whom it admits."""

import ipaddress
import re
from typing import Self

from pydantic import Field, model_validator

from qarl.settings import Settings

KEY_VARIABLE = "QARL_API_KEY"


class ServerSettings(Settings):
    host: str = Field("127.0.0.1", min_length=1)
    """The address to listen on. Any but the loopback needs --api-key."""
    port: int = Field(8000, ge=0, lt=2**16)
    """The port to listen on. 0 takes a free one."""
    api_key: str | None = Field(None, repr=False)
    """The key that clients must send. By default QARL_API_KEY, which unlike a flag is hidden from other users."""
    max_requests: int = Field(256, gt=0)
    """The most requests that run or wait at once. Further ones get status 429."""

    @model_validator(mode="after")
    def _is_guarded(self) -> Self:
        if self.api_key is None and not is_loopback(self.host):
            raise ValueError(f"--host {self.host} lets other machines in. Give --api-key, or set {KEY_VARIABLE}.")
        if self.api_key is not None and not re.fullmatch("[!-~]+", self.api_key):
            raise ValueError("--api-key must be printable ASCII with no spaces, and not empty. Choose another.")
        return self


def is_loopback(host: str) -> bool:
    """No name is looked up, since whoever owns a name decides where it leads."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
