"""The built-in timm architectures. Those that differ only in width share a row, as widths come from the weights."""

from dataclasses import replace
from functools import partial

from convserve.models.families.convnext import ConvNeXt
from convserve.models.families.mobilenet import MobileNet, Stage
from convserve.models.families.resnet import ResNet

Family = ResNet | MobileNet | ConvNeXt
"""What the timm reader gets for a name. `customized` applies a checkpoint's `model_args`, and the reader refuses
any left unread. `first_conv` is the layer whose weight tells the number of input channels. `build` records the
network, with the given global pool, and returns its logits."""

# fmt: off
RESNET_10 = ResNet((1, 1, 1, 1), bottleneck=False)
RESNET_18 = ResNet((2, 2, 2, 2), bottleneck=False)
RESNET_34 = ResNet((3, 4, 6, 3), bottleneck=False)
RESNET_14 = ResNet((1, 1, 1, 1))
RESNET_26 = ResNet((2, 2, 2, 2))
RESNET_50 = ResNet((3, 4, 6, 3))
RESNET_101 = ResNet((3, 4, 23, 3))
RESNET_152 = ResNet((3, 8, 36, 3))
RESNET_200 = ResNet((3, 24, 36, 3))
RESNET_269 = ResNet((3, 30, 48, 8))

MOBILENET_V2 = MobileNet(act_layer="relu6", stages=(
    Stage("separable", 1),
    Stage("inverted", 2, stride=2),
    Stage("inverted", 3, stride=2),
    Stage("inverted", 4, stride=2),
    Stage("inverted", 3),
    Stage("inverted", 3, stride=2),
    Stage("inverted", 1),
))
MOBILENET_V3_SMALL = MobileNet(act_layer="hard_swish", v3=True, stages=(
    Stage("separable", 1, stride=2, se=True, relu=True),
    Stage("inverted", 2, stride=2, relu=True),
    Stage("inverted", 3, kernel=5, stride=2, se=True),
    Stage("inverted", 2, kernel=5, se=True),
    Stage("inverted", 3, kernel=5, stride=2, se=True),
    Stage("pointwise", 1),
))
MOBILENET_V3_LARGE = MobileNet(act_layer="hard_swish", v3=True, stages=(
    Stage("separable", 1, relu=True),
    Stage("inverted", 2, stride=2, relu=True),
    Stage("inverted", 3, kernel=5, stride=2, se=True, relu=True),
    Stage("inverted", 4, stride=2),
    Stage("inverted", 2, se=True),
    Stage("inverted", 3, kernel=5, stride=2, se=True),
    Stage("pointwise", 1),
))
EFFICIENTNET = MobileNet(act_layer="silu", stages=(
    Stage("separable", 1, se=True),
    Stage("inverted", 2, stride=2, se=True),
    Stage("inverted", 2, kernel=5, stride=2, se=True),
    Stage("inverted", 3, stride=2, se=True),
    Stage("inverted", 3, kernel=5, se=True),
    Stage("inverted", 4, kernel=5, stride=2, se=True),
    Stage("inverted", 1, se=True),
))
LCNET = MobileNet(act_layer="hard_swish", v3=True, stages=(
    Stage("plain", 1),
    Stage("plain", 2, stride=2),
    Stage("plain", 2, stride=2),
    Stage("plain", 2, stride=2, later_kernel=5),
    Stage("plain", 4, kernel=5),
    Stage("plain", 2, kernel=5, stride=2, se=True),
))
# fmt: on

deep_stem = partial(replace, stem_type="deep")
resnet_d = partial(deep_stem, avg_down=True)
resnext = partial(replace, cardinality=32)
se = partial(replace, se=True)
tensorflow = partial(replace, pad_type="same", bn_eps=1e-3)


def deeper(row: MobileNet, multiplier: float) -> MobileNet:
    return replace(row, depth_multiplier=multiplier)


def lite(row: MobileNet) -> MobileNet:
    stages = tuple(replace(stage, se=False) for stage in row.stages)
    return replace(row, stages=stages, act_layer="relu6", fix_first_last=True)


def minimal(row: MobileNet) -> MobileNet:
    return replace(
        row, stages=tuple(replace(stage, kernel=3, se=False) for stage in row.stages), act_layer="relu"
    )


_EFFICIENTNETS = {
    f"efficientnet_{kind}{number}": deeper(row, multiplier)
    for kind, row in (("b", EFFICIENTNET), ("lite", lite(EFFICIENTNET)))
    for number, multiplier in enumerate((1.0, 1.1, 1.2, 1.4, 1.8))
}

_ROWS: dict[str, Family] = {
    "resnet18": RESNET_18,
    "resnet26": RESNET_26,
    "resnet34": RESNET_34,
    "resnet50 wide_resnet50_2": RESNET_50,
    "resnet101 wide_resnet101_2": RESNET_101,
    "resnet152": RESNET_152,
    "resnet200": RESNET_200,
    "resnet50c resnet50s": deep_stem(RESNET_50),
    "resnet101c resnet101s": deep_stem(RESNET_101),
    "resnet152c resnet152s": deep_stem(RESNET_152),
    "resnet10t": resnet_d(RESNET_10),
    "resnet14t": resnet_d(RESNET_14),
    "resnet18d": resnet_d(RESNET_18),
    "resnet26d resnet26t": resnet_d(RESNET_26),
    "resnet34d": resnet_d(RESNET_34),
    "resnet50d resnet50t": resnet_d(RESNET_50),
    "resnet101d": resnet_d(RESNET_101),
    "resnet152d": resnet_d(RESNET_152),
    "resnet200d": resnet_d(RESNET_200),
    "resnext50_32x4d": resnext(RESNET_50),
    "resnext50d_32x4d": resnext(resnet_d(RESNET_50)),
    "resnext101_32x4d resnext101_32x8d resnext101_32x16d resnext101_32x32d": resnext(RESNET_101),
    "resnext101_64x4d": resnext(RESNET_101, cardinality=64),
    "seresnet18": se(RESNET_18),
    "seresnet34": se(RESNET_34),
    "seresnet50": se(RESNET_50),
    "seresnet101": se(RESNET_101),
    "seresnet152": se(RESNET_152),
    "seresnet50t": se(resnet_d(RESNET_50)),
    "seresnet152d": se(resnet_d(RESNET_152)),
    "seresnet200d": se(resnet_d(RESNET_200)),
    "seresnet269d": se(resnet_d(RESNET_269)),
    "seresnext26d_32x4d seresnext26t_32x4d": se(resnext(resnet_d(RESNET_26))),
    "seresnext50_32x4d": se(resnext(RESNET_50)),
    "seresnext101_32x4d seresnext101_32x8d": se(resnext(RESNET_101)),
    "seresnext101_64x4d": se(resnext(RESNET_101, cardinality=64)),
    "seresnext101d_32x8d": se(resnext(resnet_d(RESNET_101))),
    "mobilenetv2_035 mobilenetv2_050 mobilenetv2_075 mobilenetv2_100 mobilenetv2_140": MOBILENET_V2,
    "mobilenetv2_110d": replace(deeper(MOBILENET_V2, 1.2), fix_first_last=True),
    "mobilenetv2_120d": replace(deeper(MOBILENET_V2, 1.4), fix_first_last=True),
    "mobilenetv3_small_050 mobilenetv3_small_075 mobilenetv3_small_100": MOBILENET_V3_SMALL,
    "mobilenetv3_large_075 mobilenetv3_large_100": MOBILENET_V3_LARGE,
    "mobilenetv3_large_150d": deeper(MOBILENET_V3_LARGE, 1.2),
    "tf_mobilenetv3_small_075 tf_mobilenetv3_small_100": tensorflow(MOBILENET_V3_SMALL),
    "tf_mobilenetv3_large_075 tf_mobilenetv3_large_100": tensorflow(MOBILENET_V3_LARGE),
    "tf_mobilenetv3_small_minimal_100": tensorflow(minimal(MOBILENET_V3_SMALL)),
    "tf_mobilenetv3_large_minimal_100": tensorflow(minimal(MOBILENET_V3_LARGE)),
    **_EFFICIENTNETS,
    **{f"tf_{name}": tensorflow(row) for name, row in _EFFICIENTNETS.items()},
    "lcnet_035 lcnet_050 lcnet_075 lcnet_100 lcnet_150": LCNET,
    "convnext_atto convnext_femto convnext_pico": ConvNeXt((2, 2, 6, 2)),
    "convnext_atto_ols convnext_femto_ols convnext_pico_ols": ConvNeXt((2, 2, 6, 2), stem_type="overlap"),
    "convnext_nano": ConvNeXt((2, 2, 8, 2)),
    "convnext_nano_ols": ConvNeXt((2, 2, 8, 2), stem_type="overlap"),
    "convnext_tiny": ConvNeXt((3, 3, 9, 3)),
    "convnext_tiny_hnf": ConvNeXt((3, 3, 9, 3), head_norm_first=True),
    "convnext_small convnext_base": ConvNeXt((3, 3, 27, 3)),
}

ARCHITECTURES = {name: row for names, row in _ROWS.items() for name in names.split()}
