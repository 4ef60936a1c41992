"""Targets, with their GPUs and devices."""

from typing import Literal

from pydantic import BaseModel, Field

GpuApi = Literal["cuda", "opencl", "metal"]
DeviceState = Literal["free", "busy", "gone"]


class Gpu(BaseModel, frozen=True):
    api: GpuApi
    model: str
    arch: str | None = None  # CUDA's, such as sm_80.

    def can_run(self, wanted: "Gpu") -> bool:
        """An artifact also holds PTX, which the driver translates for a later architecture."""
        own, other = (int((gpu.arch or "0").removeprefix("sm_")) for gpu in (self, wanted))
        return self.api == wanted.api and own >= other


class DeviceInfo(BaseModel):
    address: str
    state: DeviceState


class TargetInfo(BaseModel):
    name: str
    resolves_to: str | None = Field(default=None, description="For an alias: what it means now.")
    cpu: str | None = None
    triple: str | None = None
    features: list[str] = []
    extensions: list[str] = Field(default=[], description="For kernels in int8 and bfloat16.")
    cores: int | None = None
    workers: int = Field(default=0, description="Live workers that can take its jobs.")
    gpu: Gpu | None = None
    runs_on: Literal["worker", "devices", "nothing"] = Field(
        default="worker", description="Where it is tuned and verified."
    )
    devices: list[DeviceInfo] = []
    tracker_error: str | None = Field(default=None, description="Why no devices can be listed.")


class TargetList(BaseModel):
    targets: list[TargetInfo]
