"""Converts the smallest model of every timm and torchvision family, with random weights. Run it by hand.

    python -m tests.models.convert.sweep RESULTS.json [--seconds 120] [ARCH...]

A model passes if it converts, matches PyTorch within 1e-3 on the CPU, and plans for sm_90. Each outcome goes to
RESULTS.json at once, and a second run goes on from there. Models that are named are run again.
"""

import argparse
import json
import signal
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import timm
import torch
import torchvision

from benchmarks.random_weights import randomize
from convserve.engine import devices
from convserve.engine.errors import ModelError
from convserve.models.convert.comparison import Disagreement
from convserve.models.convert.export import export
from convserve.models.convert.sources import read_original
from convserve.models.formats.readers import read_checkpoint
from convserve.models.tasks import choose_task

# A family is one of the library's modules. The smallest are told by their names, leaving out timm's test_* models.
# The cheapest come first.
MODELS = """
    torchvision/squeezenet1_1 torchvision/shufflenet_v2_x0_5 torchvision/mobilenet_v3_small torchvision/mnasnet0_5
    torchvision/mobilenet_v2 lcnet_035 mnasnet_small starnet_s050 regnetx_002 dla46_c ese_vovnet19b_slim_dw
    ghostnet_050 repghostnet_050 convnext_zepto_rms fasternet_t0 resnet10t efficientvit_b0 mobilevit_xxs
    edgenext_xx_small tinynext_t emo_1m efficientvit_m0 deit_tiny_patch16_224 vit_tiny_patch16_224 pit_ti_224
    pvt_v2_b0 xcit_nano_12_p16_224 swiftformer_xs efficientformerv2_s0 iformer_t inception_next_atto lcnetv2_small
    hardcorenas_a rexnet_100 hgnetv2_b0 cspnext_tiny cs3darknet_focus_s mobileone_s0 fastvit_t8 repvit_m0_9 shvit_s1
    levit_128s efficientvim_m1 cpubone_nano lowformer_b0 mambaout_femto tiny_vit_5m_224 coat_lite_tiny convit_tiny
    crossvit_tiny_240 eva02_tiny_patch14_224 gmlp_ti16_224 vit_tiny_r_s16_p8_224 visformer_tiny poolformer_s12
    efficientformer_l1 nf_regnet_b0 dpn48b resnetv2_18 legacy_seresnet18 skresnet18 resnest14d halonet_h1 csatv2
    torchvision/resnet18 torchvision/regnet_y_400mf torchvision/efficientnet_b0 torchvision/googlenet
    torchvision/densenet121 densenet121 hrnet_w18_small maxvit_pico_rw_256 gcvit_xxtiny cait_xxs24_224
    res2net50_48w_2s selecsls42 inception_v3 legacy_xception xception41 tresnet_m rdnet_tiny nextvit_small
    focalnet_tiny_srf davit_tiny twins_svt_small nest_tiny swin_tiny_patch4_window7_224 swinv2_tiny_window8_256
    swinv2_cr_tiny_224 hiera_tiny_224 hieradet_small mvitv2_tiny vit_srelpos_small_patch16_224 vitamin_small_224
    tnt_s_patch16_224 volo_d1_224 sequencer2d_s convmixer_768_32 torchvision/inception_v3 torchvision/convnext_tiny
    torchvision/swin_t torchvision/maxvit_t torchvision/alexnet inception_v4 inception_resnet_v2
    torchvision/vit_b_32 beit_base_patch16_224 naflexvit_base_patch16_gap samvit_base_patch16_224 vgg11
    torchvision/vgg11 nasnetalarge pnasnet5large mobilenetv5_base qwen3_vit_88m gemma4_vit_167m deepseek_vit_412m
""".split()  # noqa: SIM905
ARCHES = [name if "/" in name else f"timm/{name}" for name in MODELS]


class OutOfTime(BaseException):
    """No Exception, so that nothing on the way takes it for a refusal."""


def families_left_out():
    models = torchvision.models
    families = {
        f"timm/{name}": module for module in timm.list_modules() for name in timm.list_models(module=module)
    }
    for name in models.list_models(models):
        families[f"torchvision/{name}"] = models.get_model_builder(name).__module__
    return set(families.values()) - {families[arch] for arch in ARCHES}


@torch.no_grad()
def random_model(arch):
    torch.manual_seed(0)
    library, _, name = arch.partition("/")
    if library == "timm":
        model = timm.create_model(name)
        size = model.pretrained_cfg["input_size"][1:]
    else:
        options = (
            {"aux_logits": False, "init_weights": False} if name in ("googlenet", "inception_v3") else {}
        )
        model, size = torchvision.models.get_model(name, **options), (224, 224)
    randomize(model, size=size)
    for parameter in model.parameters():
        if parameter.shape == (1000,):  # the classifier's bias would drown whatever comes before it
            parameter.zero_()
        elif not parameter.any():
            parameter.normal_(0, 0.02)
    return model


def attempt(arch, folder):
    """The outcome, and its error or its reason."""
    torch.save(random_model(arch).state_dict(), folder / "weights.pth")
    try:
        original = read_original(str(folder / "weights.pth"), arch, preprocess="pretrained")
        error = export(original, folder / "converted").error
        checkpoint = read_checkpoint(folder / "converted")
        devices.plan(choose_task(arch, checkpoint)[1], checkpoint.preprocessing.normalization, 1, "sm_90")
    except Disagreement as failure:
        return "wrong", str(failure)
    except ModelError as refusal:
        return "refused", str(refusal)
    except Exception as crash:
        return "crashed", repr(crash)
    return "passed", error


def _time_up(*_):
    raise OutOfTime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("arches", nargs="*", metavar="ARCH")
    parser.add_argument("--seconds", type=int, default=120, help="of CPU time for each model")
    args = parser.parse_intermixed_args()
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    signal.signal(signal.SIGPROF, _time_up)
    for arch in args.arches or [arch for arch in ARCHES if arch not in results]:
        began = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, args.seconds)
        try:
            with tempfile.TemporaryDirectory() as folder:
                results[arch] = attempt(arch, Path(folder))
        except OutOfTime:
            results[arch] = "out of time", args.seconds
        signal.setitimer(signal.ITIMER_PROF, 0)
        args.results.write_text(json.dumps(results, indent=1))
        print(arch, f"{time.process_time() - began:.0f} s", *results[arch], flush=True)

    by_outcome = defaultdict(list)
    for arch in ARCHES:
        by_outcome[results.get(arch, ["not run"])[0]].append(arch)
    for outcome, arches in by_outcome.items():
        print(f"{len(arches)} of {len(ARCHES)} {outcome}", *arches * (outcome != "passed"))
    print("families without a model here:", *families_left_out() or ["none"])


if __name__ == "__main__":
    main()
