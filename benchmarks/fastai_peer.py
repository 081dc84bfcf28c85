"""fastai's usual way to a classifier, on a folder with train/ and test/."""

import json
import sys

from fastai.vision.all import ImageDataLoaders, Resize, accuracy, set_seed, vision_learner

if __name__ == "__main__":
    set_seed(0)
    # Its loader's workers only compete for two cores. The test set picks nothing here.
    loaders = ImageDataLoaders.from_folder(
        sys.argv[1], valid="test", item_tfms=Resize(224), bs=32, num_workers=0, device="cpu"
    )
    options = {"img_size": 224} if "vit" in sys.argv[2] else {}
    learner = vision_learner(loaders, sys.argv[2], metrics=accuracy, path=".", **options)
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(4)
    print(json.dumps({"accuracy": learner.recorder.values[-1][-1]}))
