"""Tiny transformers models with random weights, whose outputs depend on the photo."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

LABELS = {"id2label": dict(enumerate(["ant", "bee", "cat"]))}
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
VIT = ENCODER | {"image_size": 32, "patch_size": 8}
WORDS = [
    "<pad>",
    "<unk>",
    "This",
    "is",
    "a",
    "photo",
    "sketch",
    "of",
    ".",
    "ant",
    "honey",
    "bee",
    "cat",
    "</s>",
]

_PARTS = {"layers": 1, "ffn_dim": 16, "attention_heads": 2}
_DETR = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _PARTS.items()}
_DETR |= {"d_model": 16, "num_queries": 5, **LABELS}


def with_random_weights(kind, config, **arguments):
    """Each layer keeps its input's scale, and none is zeroed, as the library's initialisation does to some."""
    torch.manual_seed(0)
    model = kind(config, **arguments).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, parameter.shape[1:].numel() ** -0.5)
            elif "logit_" not in name:
                parameter.uniform_(*((0.5, 1) if name.endswith(("weight", "lambda1")) else (-0.1, 0.3)))
    return model


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def _resnet():
    return transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])


def detr():
    config = transformers.DetrConfig(backbone_config=_resnet(), **_DETR)
    return with_random_weights(transformers.DetrForObjectDetection, config)


def conditional_detr():
    config = transformers.ConditionalDetrConfig(backbone_config=_resnet(), **_DETR)
    return with_random_weights(transformers.ConditionalDetrForObjectDetection, config)


def rt_detr():
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, layer_type="basic", out_indices=[2, 3, 4]
    )
    channels = {"encoder_in_channels": [8] * 3, "encoder_hidden_dim": 16, "decoder_in_channels": [16] * 3}
    config = transformers.RTDetrConfig(backbone_config=backbone, **channels, **_DETR)
    return with_random_weights(transformers.RTDetrForObjectDetection, config)


def yolos():
    config = transformers.YolosConfig(**ENCODER, image_size=[32, 48], num_detection_tokens=5, **LABELS)
    return with_random_weights(transformers.YolosForObjectDetection, config)


def depth_anything():
    backbone = transformers.Dinov2Config(
        **VIT | {"num_hidden_layers": 2, "patch_size": 14, "image_size": 56},
        out_indices=[1, 2],
        reshape_hidden_states=False,
    )
    neck = {"neck_hidden_sizes": [8, 8], "reassemble_factors": [2, 1], "fusion_hidden_size": 8}
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone, reassemble_hidden_size=16, head_hidden_size=8, **neck
    )
    return _with_positive_depths(with_random_weights(transformers.DepthAnythingForDepthEstimation, config))


def dpt():
    neck = {"neck_hidden_sizes": [8, 8], "reassemble_factors": [2, 1], "fusion_hidden_size": 8}
    config = transformers.DPTConfig(**VIT | {"num_hidden_layers": 2}, backbone_out_indices=[0, 1], **neck)
    return _with_positive_depths(with_random_weights(transformers.DPTForDepthEstimation, config))


def _with_positive_depths(model):
    """The head ends in a ReLU, which would hide most of a random map."""
    *_, last = (layer for layer in model.head.modules() if isinstance(layer, torch.nn.Conv2d))
    last.weight.data.abs_()
    return model


def glpn():
    stages = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 8], "num_attention_heads": [1, 1]}
    config = transformers.GLPNConfig(num_encoder_blocks=2, decoder_hidden_size=8, **stages)
    return with_random_weights(transformers.GLPNForDepthEstimation, config)


def swin2sr():
    config = transformers.Swin2SRConfig(
        embed_dim=8, depths=[2], num_heads=[2], window_size=4, upsampler="pixelshuffledirect"
    )
    model = with_random_weights(transformers.Swin2SRForImageSuperResolution, config)
    model.upsample.conv.weight.data *= 0.2  # so that most colours lie between black and white
    return model


def sapiens2():
    head = {
        "upsample_out_channels": [8],
        "upsample_kernel_sizes": [3],
        "conv_out_channels": [8],
        "conv_kernel_sizes": [3],
    }
    config = transformers.Sapiens2Config(**VIT, head_config=head | {"use_pixel_shuffle": True}, num_labels=4)
    return with_random_weights(transformers.Sapiens2ForImageMatting, config)


def save_dual_encoder(folder, name):
    """Saves CLIP or Siglip with one processor for images and text, which writes no preprocessor_config.json."""
    end = len(WORDS) - 1
    text = ENCODER | {"vocab_size": len(WORDS), "bos_token_id": 1, "eos_token_id": end, "pad_token_id": 0}
    config = getattr(transformers, f"{name}Config")(text_config=text, vision_config=VIT)
    model = with_random_weights(getattr(transformers, f"{name}Model"), config)
    model.logit_scale.data.fill_(2)
    if name == "Siglip":
        model.logit_bias.data.fill_(-1)
    sizes = {"size": 32, "crop_size": 32} if name == "CLIP" else {"size": {"height": 32, "width": 32}}
    images = getattr(transformers, f"{name}ImageProcessorPil")(**sizes)
    save(folder, model, getattr(transformers, f"{name}Processor")(images, tokenizer()))
    return model, images


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", len(WORDS) - 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", unk_token="<unk>")
