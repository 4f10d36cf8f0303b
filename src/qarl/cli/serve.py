"""`qarl serve`: a policy behind OpenAI's API."""

import argparse
import logging
import os
import signal
import socket

from qarl.cli.flags import add_flags, given
from qarl.errors import QarlError
from qarl.sample.policy_settings import PolicySettings, inherited
from qarl.serve.settings import KEY_VARIABLE, ServerSettings

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "qarl serve MODEL [--host 127.0.0.1] [--port 8000] [--api-key KEY] [flags]"
    parser.add_argument("model", metavar="MODEL", help="a hub name, a model folder or a run folder")
    add_flags(parser, ServerSettings.model_fields)
    group = parser.add_argument_group("The policy", "For a run folder, the run's own settings replace these defaults.")
    fields = PolicySettings.fields()
    add_flags(group, fields, only=fields.keys() - {"max_prompt_tokens"})


def run(args: argparse.Namespace) -> None:
    from_environment = {"api_key": os.environ.get(KEY_VARIABLE) or None}
    settings = ServerSettings.parse(from_environment | given(args, ServerSettings.model_fields))
    fields = PolicySettings.fields()
    with _listen(settings) as listener:
        policy_settings = PolicySettings.parse(inherited(args.model, fields, given(args, fields)))
        _serve(args.model, policy_settings, settings, listener)


def _listen(settings: ServerSettings) -> socket.socket:
    """The port is taken before the model loads. Clients that come early wait for it."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise QarlError(
            f"cannot listen on {settings.host}, port {settings.port}: {reason}. Choose another --port or --host."
        ) from None
    # Connections inherit this. Without it, a reply's body would wait 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _serve(model: str, policy_settings: PolicySettings, settings: ServerSettings, listener: socket.socket) -> None:
    # These import torch, which a mistake in the flags should not have to wait for.
    from qarl.model.folder import ModelFolder
    from qarl.sample.engine import Engine
    from qarl.sample.policy import load_model
    from qarl.serve.server import Server

    folder = ModelFolder(model)
    engine = Engine(load_model(folder, policy_settings), folder, policy_settings.engine)
    server = Server(engine, folder, policy_settings.prompts, settings)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: server.stop())

    host = f"[{settings.host}]" if listener.family == socket.AF_INET6 else settings.host
    url = f"http://{host}:{listener.getsockname()[1]}/v1"
    scheme = policy_settings.quant.scheme
    logger.info("Serving %s in %s at %s with a context of %d tokens.", model, scheme, url, engine.max_length)
    server.run(listener)
