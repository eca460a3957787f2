"""Pretrained image models from `timm`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import InputError, describe, import_extra
from harness.tasks.recipe import Labels

from .config import InputSpec


class Timm(nn.Module):
    """`name` is timm's own, a hub's `owner/model`, or a folder.

    The head is a new one, unless `num_classes` is None.
    """

    def __init__(
        self,
        num_classes: int | None,
        *,
        name: str,
        pretrained: bool = True,
        gradient_checkpointing: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        timm, source = import_extra("timm", "timm"), name
        if Path(name).is_dir():
            source = f"local-dir:{name}"
        elif "/" in name and ":" not in name:
            source = f"hf-hub:{name}"
        try:
            self.net = timm.create_model(source, pretrained, num_classes=num_classes, **options)
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"Cannot load model.name={name} ({describe(error)}). Give a hub name or a folder."
            ) from None
        # Reset the head: timm keeps the pretrained one if the number of classes is the same.
        found = self.net.get_classifier()  # A distilled model has two, and averages them.
        heads: Any = nn.ModuleList(found if isinstance(found, tuple) else [found])
        self.parallel_heads = len(heads)
        heads = heads if num_classes else nn.ModuleList()
        for layer in heads.modules():
            if hasattr(layer, "reset_parameters"):
                layer.reset_parameters()
        # Until its last layer has learned something, a head of zeros sends no gradient back. A
        # random one would send noise through the pretrained layers.
        for head in heads:
            for weight in [p for p in head.parameters() if p.ndim > 1][-1:]:
                nn.init.zeros_(weight)
        if gradient_checkpointing:
            self.net.set_grad_checkpointing()
        own = timm.data.resolve_model_data_config(self.net)
        size, mean, std = own["input_size"][-1], tuple(own["mean"]), tuple(own["std"])
        self.input_spec = InputSpec(
            options.get("img_size", size), own["crop_pct"], own["interpolation"], mean, std
        )
        self.to(memory_format=torch.channels_last)

    def own_labels(self) -> Labels:
        """Those that it was published with. ImageNet's classes are ids, so they get titles too."""
        import timm

        config = self.net.pretrained_cfg
        if isinstance(names := config.get("label_names"), list):
            return {"classes": names}
        if subset := timm.data.infer_imagenet_subset(self.net):
            info = timm.data.ImageNetInfo(subset)
            ids = info.label_names()
            return {
                "classes": ids,
                "titles": [f"{i} {info.label_name_to_description(i)}" for i in ids],
            }
        if not self.net.num_classes:
            raise InputError("This model has no classes. Fine-tune it first, with model=timm.")
        return {"classes": list(map(str, range(self.net.num_classes)))}

    def resize_input(self, size: int) -> None:
        """A transformer's position embeddings are interpolated. Some models take one size only."""
        is_fixed = self.net.pretrained_cfg.get("fixed_input_size")
        if (
            size != self.input_spec.size
            and is_fixed
            and not getattr(self.net, "dynamic_img_size", 0)
        ):
            if not hasattr(self.net, "set_input_size"):
                return
            self.net.set_input_size(img_size=(size, size))
        self.input_spec = replace(self.input_spec, size=size)

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images.contiguous(memory_format=torch.channels_last))

    def export(self, folder: Path, classes: list[str], spec: InputSpec) -> None:
        """A folder for `timm.create_model("local-dir:...", pretrained=True)`."""
        import timm

        about = {"label_names": classes, "pretrained_cfg": {"num_classes": len(classes)}}
        self.net.pretrained_cfg = self.net.pretrained_cfg | {
            "input_size": (3, spec.size, spec.size),
            "crop_mode": "squash" if spec.fit == "squash" else "center",
        }
        self.to(memory_format=torch.contiguous_format)  # safetensors takes no other layout.
        timm.models.save_for_hf(self.net, str(folder), about, safe_serialization=True)
