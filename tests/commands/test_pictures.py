from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import jaccard_score


def save(path, array):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array.astype(np.uint8)).save(path)


def test_folders_of_pictures_are_classified_and_labelled(run, refusal):
    rng, names = np.random.default_rng(0), ["across", "down"]
    for index in range(40):
        stripes = np.tile(rng.integers(0, 200, (7, 1)), 7) + rng.integers(0, 20, (7, 7))
        save(
            f"{'train/' + names[index % 2] if index < 34 else 'new'}/{index}.png",
            stripes.T if index % 2 else stripes,
        )
    result = run("data=images", "data.path=train", "model.blocks=[4,8]", "trainer.max_steps=80")
    assert result.metrics["test/accuracy"] == 1 and (result.folder / "figures" / "confusion.png").exists()
    predict = ["action=predict", f"run={result.folder}", "input=new", "output=labels.csv"]
    run(*predict)
    assert pd.read_csv("labels.csv")["class"].tolist() == names * 3
    save("new/odd.png", np.zeros((9, 7)))
    assert "odd.png" in refusal(*predict)


def test_masks_are_learnt_and_written_in_their_own_values(run):
    rng = np.random.default_rng(0)
    masks = np.kron(rng.choice([0, 100, 255], (24, 3, 3)), np.ones((3, 3), int))
    for index, mask in enumerate(masks):
        save(f"cells/images/{index}.png", mask * 0.7 + rng.integers(0, 60, mask.shape))
        save(f"cells/masks/{index}.png", mask)
    choices = [
        "data=images",
        "data.path=cells",
        "data.test_fraction=0",
        "model.blocks=[4,6,4]",
        "solver.steps=1",
    ]
    result = run(*choices, "trainer.max_steps=120", "optimizer.lr=0.03")
    run("action=predict", f"run={result.folder}", "input=cells/images", "output=found")
    found = np.stack([Image.open(f"found/{index}.png") for index in range(len(masks))])
    overlap = jaccard_score(masks.ravel(), found.ravel(), labels=[100, 255], average="macro")
    assert result.metrics["train/iou"] == pytest.approx(overlap) and overlap > 0.8
    assert (result.folder / "figures" / "masks.png").exists()


@pytest.mark.parametrize(
    "more", ["optimizer=gauss_newton", "gradient=adjoint", "solver=bosh3", "optimizer=lbfgs"]
)
def test_pictures_take_other_optimisers_and_gradients(run, more):
    pixels = np.random.default_rng(0).normal(size=(12, 4, 4))
    np.savez("data.npz", images=pixels, masks=(pixels > 0).astype(int))
    choices = [
        "data=images",
        "data.path=data.npz",
        "field.width=2",
        "field.nodes=1",
        "field.activation=tanh",
        more,
    ]
    before, after = (run(*choices, f"trainer.max_steps={steps}").metrics["train/loss"] for steps in (0, 3))
    assert after < before
