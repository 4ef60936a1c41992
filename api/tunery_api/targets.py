"""What a target's name means, given the operator's targets and the workers that have been seen."""

import contextlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait

from tunery.constants import CUDA, HOST
from tunery.documents import DeviceInfo, TargetInfo
from tunery.errors import InputError, UnavailableError, quoted
from tunery_common.hardware import Hardware
from tunery_common.rpc.survey import listing, survey
from tunery_common.targets import NamedTarget, unknown_target
from tunery_storage.workers import Host, WorkerStatus

_Offer = tuple[Hardware, WorkerStatus]

_GLANCE_S = 0.5


def resolve_target(
    name: str, worker_statuses: list[WorkerStatus], named: Mapping[str, NamedTarget]
) -> tuple[NamedTarget | None, Host | None]:
    """The target, and a worker that builds for it.

    Before any worker has registered there is no worker, and `host` is no target: its job waits.
    """
    if name in named:
        return named[name], worker_statuses[0].host if worker_statuses else None
    offers = _offers(worker_statuses)
    if name in (HOST, CUDA):
        meant = [offer for offer in offers if bool(offer[0].gpu) == (name == CUDA)]
        live = sorted({hardware.name for hardware, seen in meant if seen.is_live})
        if len(live) > 1:
            raise InputError(
                "ambiguous_target",
                f"The workers differ, so {name!r} is ambiguous. Choose one of {quoted(live)}.",
            )
    else:
        meant = [offer for offer in offers if offer[0].name == name]
    if meant:
        return NamedTarget(hardware=meant[0][0]), meant[0][1].host
    if name == HOST:
        return None, None
    raise unknown_target(name, dict.fromkeys([HOST, *(own.name for own, _ in offers), *named]))


def list_targets(
    worker_statuses: list[WorkerStatus], named: Mapping[str, NamedTarget], surveying: bool = True
) -> list[TargetInfo]:
    """Without `surveying`, no tracker is asked for its devices."""
    own: dict[str, TargetInfo] = {}
    for hardware, seen in _offers(worker_statuses):
        own.setdefault(hardware.name, _described(hardware)).workers += seen.is_live
    aliases = {HOST: TargetInfo(name=HOST)}
    for alias in (HOST, CUDA):
        with contextlib.suppress(InputError):
            if target := resolve_target(alias, worker_statuses, {})[0]:
                meant = target.hardware.name
                aliases[alias] = own[meant].model_copy(update={"name": alias, "resolves_to": meant})
    workers = sum(seen.is_live for seen in worker_statuses)
    with ThreadPoolExecutor(len(named) or 1) as pool:  # So that silent trackers' waits overlap.
        others = pool.map(lambda target: _with_devices(target, workers, surveying), named.values())
    return [*aliases.values(), *own.values(), *others]


def targets_without_devices(named: Mapping[str, NamedTarget]) -> set[str]:
    """Those whose tracker has none now, or is down. A form must not wait for one that is slow."""
    pool = ThreadPoolExecutor(len(named) or 1)
    asked = {
        pool.submit(listing, devices.tracker, devices.key): name
        for name, target in named.items()
        if (devices := target.setup.devices)
    }
    pool.shutdown(wait=False)
    answered, _ = wait(asked, _GLANCE_S)
    return {asked[each] for each in answered if each.exception() or not each.result().registered}


def _offers(worker_statuses: list[WorkerStatus]) -> list[_Offer]:
    return [(hardware, seen) for seen in worker_statuses for hardware in seen.host.offers]


def _described(hardware: Hardware) -> TargetInfo:
    return TargetInfo(
        name=hardware.name,
        cpu=hardware.cpu,
        triple=hardware.triple,
        features=list(hardware.features),
        extensions=list(hardware.extensions),
        cores=hardware.cores,
        gpu=hardware.gpu,
    )


def _with_devices(target: NamedTarget, workers: int, surveying: bool) -> TargetInfo:
    info, devices = _described(target.hardware), target.setup.devices
    info.workers, info.runs_on = workers, "devices" if devices else "nothing"
    try:
        found = survey(listing(devices.tracker, devices.key)) if devices and surveying else []
        info.devices = [DeviceInfo(address=str(each.address), state=each.state) for each in found]
    except UnavailableError as error:
        info.tracker_error = error.message
    return info
