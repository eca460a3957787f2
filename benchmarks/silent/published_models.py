"""Healthy programs with models from torchvision, timm and Transformers, tiny and untrained."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import harness
from benchmarks.silent import healthy
from benchmarks.silent.common import (
    STEPS,
    Batch,
    adam,
    classify,
    guarded,
    images,
    protected,
    tokens,
    update,
)
from harness import Summary


def protected_classifier(model: nn.Module, data: TensorDataset, **options: Any) -> Summary:
    optimizer = adam(model)

    def train_step(*batch: Tensor) -> Tensor:
        return update(optimizer, classify(model, batch))

    return protected(train_step, [model, optimizer], data, batch_size=16, **options)


@healthy
def torchvision_mobilenet(**options: Any) -> Summary:
    """MobileNetV2, with depthwise convolutions, BatchNorm and dropout."""
    torch.manual_seed(0)
    from torchvision.models import MobileNetV2

    blocks = [[1, 16, 1, 1], [2, 32, 2, 2]]
    model = MobileNetV2(num_classes=4, width_mult=0.25, inverted_residual_setting=blocks)
    return harness.fit(
        model, adam(model), classify, images(16), batch_size=16, max_steps=STEPS, **options
    )


@healthy
def torchvision_vit(**options: Any) -> Summary:
    """A Vision Transformer, whose head and class token start at zero."""
    torch.manual_seed(1)
    from torchvision.models import VisionTransformer

    model = VisionTransformer(
        image_size=8,
        patch_size=4,
        num_layers=2,
        num_heads=2,
        hidden_dim=16,
        mlp_dim=32,
        num_classes=4,
    )
    return guarded(model, adam(model), classify, images(), batch_size=16, **options)


@healthy
def torchvision_swin(**options: Any) -> Summary:
    """A Swin Transformer, which folds its windows into the batch axis and drops paths."""
    torch.manual_seed(2)
    from torchvision.models import SwinTransformer

    model = SwinTransformer(
        patch_size=[2, 2],
        embed_dim=8,
        depths=[2, 1],
        num_heads=[1, 2],
        window_size=[2, 2],
        num_classes=4,
    )
    return protected_classifier(model, images(), **options)


@healthy
def timm_resnet(**options: Any) -> Summary:
    """A ResNet with squeeze-and-excitation, in which each block's last norm starts at zero."""
    torch.manual_seed(3)
    import timm

    model = timm.create_model(
        "seresnet18", pretrained=False, num_classes=4, layers=(1, 1, 1, 1), channels=(8, 8, 16, 16)
    )
    return guarded(model, adam(model), classify, images(16), batch_size=16, **options)


@healthy
def timm_convnext(**options: Any) -> Summary:
    """ConvNeXt, whose layer scales of 1e-6 leave its blocks with tiny gradients."""
    torch.manual_seed(4)
    from timm.models.convnext import ConvNeXt

    model = ConvNeXt(num_classes=4, depths=(1, 1, 1, 1), dims=(8, 8, 16, 16))
    return harness.fit(
        model, adam(model), classify, images(32), batch_size=16, max_steps=STEPS, **options
    )


@healthy
def timm_mixer(**options: Any) -> Summary:
    """MLP-Mixer, which transposes patches and channels, both as many as the batch has samples."""
    torch.manual_seed(5)
    from timm.models.mlp_mixer import MlpMixer

    model = MlpMixer(
        num_classes=4, img_size=8, patch_size=2, num_blocks=2, embed_dim=16, drop_path_rate=0.1
    )
    return protected_classifier(model, images(), **options)


@healthy
def transformers_bert(**options: Any) -> Summary:
    """BERT classifies padded sequences, with token types that are all zero."""
    torch.manual_seed(6)
    from transformers import AutoConfig, AutoModelForSequenceClassification

    config = AutoConfig.for_model(
        "bert",
        vocab_size=33,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=12,
        num_labels=4,
    )
    model = AutoModelForSequenceClassification.from_config(config).train()
    ids = tokens().tensors[0]
    mask = (torch.arange(12) < torch.randint(6, 13, (len(ids), 1))).long()
    data = TensorDataset((ids + 1) * mask, mask, torch.zeros_like(ids), ids[:, 0] // 8)

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        ids, mask, types, labels = batch
        return model(input_ids=ids, attention_mask=mask, token_type_ids=types, labels=labels).loss

    return harness.fit(model, adam(model), loss_fn, data, batch_size=16, max_steps=STEPS, **options)


@healthy
def transformers_gpt2(**options: Any) -> Summary:
    """GPT-2, with tied embeddings and labels that equal its inputs."""
    torch.manual_seed(7)
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        "gpt2",
        vocab_size=32,
        n_positions=12,
        n_embd=16,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    model = AutoModelForCausalLM.from_config(config).train()

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        return model(input_ids=batch[0], labels=batch[0]).loss

    return guarded(model, adam(model), loss_fn, tokens(), batch_size=16, **options)


@healthy
def transformers_t5(**options: Any) -> Summary:
    """T5, whose relative positions come from a column broadcast against a row."""
    torch.manual_seed(8)
    from transformers import AutoConfig, AutoModelForSeq2SeqLM

    config = AutoConfig.for_model(
        "t5",
        vocab_size=32,
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
        use_cache=False,
    )
    model = AutoModelForSeq2SeqLM.from_config(config).train()
    optimizer = adam(model, 1e-2)

    def train_step(source: Tensor, target: Tensor) -> Tensor:
        return update(optimizer, model(input_ids=source, labels=target).loss)

    return protected(train_step, [model, optimizer], tokens(), batch_size=16, **options)
