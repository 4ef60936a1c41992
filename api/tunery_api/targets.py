"""What a target's name means, given the workers that have been seen."""

import contextlib

from tunery.errors import InputError, quoted
from tunery.types import HOST, TargetInfo
from tunery_storage.workers import Host, Sighting


def resolve_target(name: str, sightings: list[Sighting]) -> Host | None:
    """None only for `host` before any worker has registered: the job then waits for the first."""
    if name == HOST:
        live = sorted({seen.host.hardware.name for seen in sightings if seen.is_live})
        if len(live) > 1:
            raise InputError(
                "ambiguous_target",
                f"The workers differ, so {HOST!r} is ambiguous. Choose one of {quoted(live)}.",
            )
        return sightings[0].host if sightings else None
    hosts = _by_name(sightings)
    if name not in hosts:
        raise InputError(
            "unknown_target",
            f"There is no target {name!r}. Choose one of {quoted([HOST, *hosts])}.",
        )
    return hosts[name]


def list_targets(sightings: list[Sighting]) -> list[TargetInfo]:
    targets = {
        name: TargetInfo(
            name=name,
            cpu=host.hardware.cpu,
            triple=host.hardware.triple,
            features=list(host.hardware.features),
            cores=host.hardware.cores,
            workers=sum(seen.is_live and seen.host.hardware.name == name for seen in sightings),
        )
        for name, host in _by_name(sightings).items()
    }
    alias = TargetInfo(name=HOST)
    with contextlib.suppress(InputError):
        if host := resolve_target(HOST, sightings):
            meant = host.hardware.name
            alias = targets[meant].model_copy(update={"name": HOST, "resolves_to": meant})
    return [alias, *targets.values()]


def _by_name(sightings: list[Sighting]) -> dict[str, Host]:
    hosts: dict[str, Host] = {}
    for seen in sightings:
        hosts.setdefault(seen.host.hardware.name, seen.host)
    return hosts
