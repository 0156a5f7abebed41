"""The documented API, which rents Pro instances by GPU spec."""

from typing import Any

from glaunch_plugins.autodl import timer
from glaunch_plugins.autodl.cloud import GONE, Cloud, Listed, Login, Offer, read_listed, read_login
from glaunch_plugins.autodl.errors import NotFoundError
from glaunch_plugins.autodl.settings import Settings

# No call lists the specs or the public images, so other ids are accepted too.
SPECS = {
    "4090D": ("RTX 4090D", 24),
    "v-32g-p": ("RTX 4080 or 4080 Super", 32),
    "5090-p": ("RTX 5090", 32),
    "v-48g-350w": ("RTX 3090", 48),
    "v-48g": ("RTX 4090", 48),
    "h800": ("H800", 80),
    "pro6000-p": ("RTX PRO 6000", 96),
}
PUBLIC_IMAGES = {
    "base-image-l2t43iu6uk": "PyTorch 2.0.0, CUDA 11.8, Python 3.8",
    "base-image-l374uiucui": "PyTorch 1.11, CUDA 11.3, Python 3.8",
    "base-image-mbr2n4urrc": "Miniconda, CUDA 11.6, Python 3.8",
}


class ProApi(Cloud):
    instance_path = "/api/v1/dev/instance/pro"
    create_path = f"{instance_path}/create"

    def offers(self) -> list[Offer]:
        return [Offer(gpu) for gpu in self.settings.wanted_gpus]

    @staticmethod
    def order(settings: Settings, offer: Offer, name: str) -> dict[str, Any]:
        major, minor = settings.cuda_version
        return {
            "instance_name": name,
            "gpu_spec_uuid": offer.gpu,
            "req_gpu_amount": settings.gpus,
            "image_uuid": settings.image,
            "cuda_v_from": major * 10 + minor,
            "expand_system_disk_by_gb": settings.disk,
            **({"data_center_list": list(settings.regions)} if settings.regions else {}),
            "start_command": timer.start_command(settings.timer),
        }

    def instances(self) -> list[Listed]:
        return read_listed(self.transport.pages(f"{self.instance_path}/list"))

    def status(self, instance: str) -> str:
        try:
            return str(self.transport.read("GET", f"{self.instance_path}/status", instance_uuid=instance))
        except NotFoundError:
            return GONE

    def login(self, instance: str) -> Login:
        return read_login(
            self.transport.read("GET", f"{self.instance_path}/snapshot", instance_uuid=instance)
        )

    def power_on(self, instance: str) -> None:
        self._act("power_on", instance, payload="gpu", start_command=timer.start_command(self.settings.timer))

    def guard_boot(self, instance: str, seconds: float | None) -> None:
        """The start command has armed the instance's own timer."""

    def wallet(self) -> Any:
        return self.transport.read("POST", "/api/v1/dev/wallet/balance")

    def gpus(self) -> list[dict[str, Any]]:
        return [{"gpu": spec, "card": card, "memory_gb": memory} for spec, (card, memory) in SPECS.items()]

    def images(self) -> list[dict[str, Any]]:
        public = [
            {"image": image, "kind": "public", "about": about} for image, about in PUBLIC_IMAGES.items()
        ]
        return public + [
            {"image": row.get("image_uuid"), "kind": "private", "about": row.get("name")}
            for row in self.transport.pages(f"{self.instance_path}/image/private/list")
        ]
