"""Saves UniAD's tests minutes: the ResNet runs once for each set of images. Images that differ in a bit run anew."""

import hashlib
from pathlib import Path

import torch


def remember_features(model, folder):
    extract = model.extract_img_feat

    def remembered(img):
        digest = hashlib.sha256(img.cpu().numpy().tobytes())
        for weight in [*model.img_backbone.state_dict().values(), *model.img_neck.state_dict().values()]:
            digest.update(weight.cpu().numpy().tobytes())
        if not (path := Path(folder, f"{digest.hexdigest()}.features")).exists():
            torch.save(extract(img), path)
        return torch.load(path)

    model.extract_img_feat = remembered


def planner(features, **arguments):
    from flowsim_gym.planners.uniad.planner import UniAD

    made = UniAD(**arguments)
    remember_features(made.model, features)
    return made
