"""The experiments that reproduce.py runs: the settings of each row, and the datasets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mgdat_kit.modeling.tta import TWO_SCALE_ZOOMS


class Experiment(NamedTuple):
    rows: dict[str, dict[str, Any]]  # each row's overrides of the default settings
    datasets: tuple[str, str] = ("nwpu", "dior")  # the default source and target
    paper_map: Sequence[float] = ()  # the paper's mAP on those datasets, for the first rows
    figure_name: str = ""  # the figure that shows the rows' detections side by side
    sweep: str = ""  # the setting to plot mAP against
    split: str = "test"  # the target's split to evaluate
    on_shifts: bool = False  # run on the seven shifts instead of `datasets`


# Faster R-CNN with flips as its only augmentation, and no EMA: the paper's SourceOnly
PLAIN_SOURCE_ONLY: dict[str, Any] = {
    "method": "source-only",
    "strong": False,
    "ema": 0.0,
    "zoom": (1.0, 1.0),
    "rotate90": False,
    "object_crops": False,
}
METHOD_ROWS: dict[str, dict[str, Any]] = {
    "SourceOnly, plain": PLAIN_SOURCE_ONLY,
    "DA-Faster": {"method": "da-faster"},
    "RFA-Net": {"method": "rfa-net"},
    "Adaptive Teacher": {"method": "adaptive-teacher"},
    "ConfMix": {"method": "confmix"},
    "MGDAT": {},
    "Source-only": {"method": "source-only"},
    "Oracle": {"method": "oracle"},
}
ABLATIONS: dict[str, dict[str, Any]] = {"MGDAT": {}} | {
    f"w/o {', '.join(off.upper().split())}": dict.fromkeys(off.split(), False)
    for off in ("pfa", "imfa", "infa", "imfa infa", "pfa infa", "pfa imfa", "pfa imfa infa")
}
NO_ALIGNMENT = ABLATIONS["w/o PFA, IMFA, INFA"]
PAPER_INTERPRETATIONS: dict[str, dict[str, Any]] = {
    "MGDAT": {},
    "labelled instances": {"instances": "labelled"},
    "faster discriminators": {"discriminator_lr": 1000.0},
    "weak burn-up": {"strong_burn_up": False},
    "strong source views only": {"weak_source_probability": 0.0},
    "random erasing": {"random_erasing": True},
    "one source scale": {"zoom": (1.0, 1.0)},
    "uniform crops": {"object_crops": False},
    "no rotation": {"rotate90": False},
}
PLUS: dict[str, Any] = {"recipe": "plus"}
PLUS_SOURCE_ONLY = PLUS | {"method": "source-only"}
SOURCE_ABLATIONS: dict[str, dict[str, Any]] = {  # those that need no target
    "w/o a second view in detection": {"test_zoom": (1.0,)},
    "with a second view in detection": {"test_zoom": TWO_SCALE_ZOOMS},
    "w/o random zoom": {"zoom": (1.0, 1.0)},
    "w/o sensor augmentation": {"sensor_augmentation": False},
    "w/o rotation": {"rotate90": False},
    "w/o object crops": {"object_crops": False},
    "w/o stride 8": {"stride": 16, "anchor_sizes": (32, 64, 128, 256, 512)},
    "w/o AdamW": {"optimizer": "sgd", "lr": 0.005},
    "w/o linear decay": {"cool_down": 0.0},
}
PLUS_ABLATIONS: dict[str, dict[str, Any]] = {
    "MGDAT, plus": {},
    "w/o the target": {"method": "source-only"},
    "with the paper's teacher": {"teacher": "paper", "target_zoom": (0.7, 2.0), "threshold": 0.6},
    **SOURCE_ABLATIONS,
    "with PFA, IMFA, INFA": {"pfa": True, "imfa": True, "infa": True},
}
EXPERIMENTS = {
    "dota10": Experiment(
        METHOD_ROWS | {"Source-only, plus": PLUS_SOURCE_ONLY, "Plus": PLUS}, ("nwpu", "dota10")
    ),
    "table2": Experiment(
        METHOD_ROWS, ("nwpu", "dior"), (31.34, 37.79, 51.74, 48.78, 54.05, 55.07), "figure2"
    ),
    "table3": Experiment(
        METHOD_ROWS, ("nwpu", "hrrsd"), (29.45, 42.33, 52.25, 50.61, 52.74, 56.62), "figure3"
    ),
    "table4": Experiment(
        METHOD_ROWS, ("dior", "hrrsd"), (39.16, 39.76, 52.81, 51.31, 53.81, 54.47), "figure4"
    ),
    "table5": Experiment(
        ABLATIONS,
        paper_map=(55.07, 51.34, 52.61, 51.98, 50.22, 49.18, 49.59),
        figure_name="figure5",
    ),
    "figure6": Experiment(
        {str(x): {"lambda_dis": x} for x in (0.001, 0.005, 0.01, 0.05, 0.1)}, sweep="lambda_dis"
    ),
    "figure7": Experiment(
        {str(x): {"lambda_unsup": x} for x in (0.1, 0.5, 1.0, 1.5)}, sweep="lambda_unsup"
    ),
    "figure8": Experiment(dict(list(METHOD_ROWS.items())[:6])),
    "plus": Experiment(
        {
            "MGDAT": {},
            "Source-only, plus": PLUS_SOURCE_ONLY,
            "MGDAT, plus": PLUS,
            "Oracle, plus": PLUS | {"method": "oracle"},
        }
    ),
    "plus-ablation": Experiment(
        {name: PLUS | overrides for name, overrides in PLUS_ABLATIONS.items()}, split="train"
    ),
    "shifts": Experiment(
        {
            "Source-only, plus": PLUS_SOURCE_ONLY,
            "Plus": PLUS,
            "Oracle, plus": PLUS | {"method": "oracle"},
        },
        on_shifts=True,
    ),
    "shifts-paper": Experiment(
        {
            "Source-only": {"method": "source-only"},
            "MGDAT": {},
            "w/o PFA, IMFA, INFA": NO_ALIGNMENT,
            "SourceOnly, plain": PLAIN_SOURCE_ONLY,
        },
        on_shifts=True,
    ),
    "shifts-readings": Experiment(PAPER_INTERPRETATIONS, split="train", on_shifts=True),
    "shifts-ablation": Experiment(
        {name: PLUS | overrides for name, overrides in PLUS_ABLATIONS.items()},
        split="train",
        on_shifts=True,
    ),
    "shifts-ingredients": Experiment(
        {"Source-only, plus": PLUS_SOURCE_ONLY}
        | {name: PLUS_SOURCE_ONLY | overrides for name, overrides in SOURCE_ABLATIONS.items()},
        split="train",
        on_shifts=True,
    ),
}
