"""`tunery tracker` and `tunery device`."""

import ipaddress
import logging
import re
import socket
import threading

import click

from tunery_cli import options
from tunery_common.rpc.wire import KEY, TRACKER_PORT, Address, listen
from tunery_common.stopping import on_stop_signal

logger = logging.getLogger(__name__)


def _address(_context: click.Context, _option: click.Parameter, text: str) -> Address:
    try:
        return Address.parse(text)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from error


def _key(_context: click.Context, _option: click.Parameter, text: str) -> str:
    if not re.fullmatch(KEY, text):
        raise click.BadParameter("a key is up to 64 letters, digits, dots, dashes and underscores.")
    return text


@click.command()
@options.listening(TRACKER_PORT)
def tracker(host: str, port: int) -> None:
    """Run the tracker, through which workers find devices."""
    with listen(host, port) as listener:
        from tunery_compiler.measuring.devices.tracker import run_tracker

        _announce(listener, "can take its devices, or pass for one")
        run_tracker(listener)


@click.command()
@click.option("--key", required=True, callback=_key, help="That of its target in the targets file.")
@click.option(
    "--tracker", default=f"127.0.0.1:{TRACKER_PORT}", callback=_address, metavar="HOST:PORT"
)
@options.listening(0)
@click.option("--advertise", metavar="HOST", help="Where workers reach it, if not at --host.")
def device(key: str, tracker: Address, host: str, port: int, advertise: str | None) -> None:
    """Offer this machine to a tracker, to be tuned and verified on."""
    from tunery_common.rpc.device import DeviceServer

    stop = threading.Event()
    on_stop_signal(stop.set)
    with listen(host, port) as listener:
        own = _announce(listener, "can run any code on this machine")
        if own.is_loopback and tracker.host not in (str(own), "localhost") and not advertise:
            logger.warning("only this machine can reach the device: see --host")
        reached_at = advertise or (None if own.is_unspecified else str(own))
        DeviceServer(listener, tracker, key, reached_at).run(stop)


def _announce(
    listener: socket.socket, danger: str
) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for package in ("tunery_common", "tunery_cli"):
        logging.getLogger(package).setLevel(logging.INFO)
    address = Address(*listener.getsockname()[:2])
    logger.info("listening on %s", address)
    if not (own := ipaddress.ip_address(address.host)).is_loopback:
        logger.warning("there is no authentication: whoever reaches this port %s", danger)
    return own
