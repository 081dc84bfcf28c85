"""fastai's usual way to a classifier, on a folder with train/ and test/."""

import json
import sys

from fastai.vision.all import ImageDataLoaders, Resize, accuracy, set_seed, vision_learner

if __name__ == "__main__":
    folder, model, device = sys.argv[1:]
    set_seed(0)
    workers = 0 if device == "cpu" else 8  # on a CPU they only compete with the training
    loaders = ImageDataLoaders.from_folder(
        folder, valid="test", item_tfms=Resize(224), bs=32, num_workers=workers, device=device
    )
    options = {"img_size": 224} if "vit" in model else {}
    learner = vision_learner(loaders, model, metrics=accuracy, path=".", **options)
    # The test set is scored once, at the end, and not after each epoch.
    test, loaders.loaders[1] = loaders.valid, loaders.valid.new(loaders.valid_ds.new_empty())
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(4)
        print(json.dumps({"accuracy": learner.validate(dl=test)[-1]}))
