import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

import relode
from relode.errors import InputError
from relode.models.base import KINDS

pytestmark = pytest.mark.usefixtures("undrawn")

KEPT = Path(__file__).parent / "checkpoints"


class Touching:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


@pytest.fixture
def altered(tmp_path):
    """Copies a kept checkpoint, and lets `change` at its content."""

    def alter(kind, change):
        content = torch.load(KEPT / f"{kind}.ckpt", weights_only=True)
        change(content)
        torch.save(content, tmp_path / "model.ckpt")
        return tmp_path / "model.ckpt"

    return alter


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"module", "lightning"}))
def test_the_checkpoints_of_format_one_give_their_outputs(kind):
    """These files are never made again: a release that fails here has broken its users' models."""
    case = json.loads((KEPT / "outputs.json").read_text())[kind]
    model = relode.load(KEPT / f"{kind}.ckpt")
    arguments = {name: torch.tensor(value, dtype=torch.float64) for name, value in case["arguments"].items()}
    outputs = model(*arguments.values())
    assert model.kind == kind
    torch.testing.assert_close(
        outputs, torch.tensor(case["outputs"], dtype=torch.float64), rtol=1e-9, atol=1e-12
    )


def test_a_field_of_a_strangers_own_is_imported_only_with_trust(run, refusal, own_field, tmp_path):
    folder = run(*own_field(), "data.points=60", "optimizer=adam", "trainer.max_steps=1").folder
    del sys.modules[f"field_{tmp_path.name}"]
    (tmp_path / "imported").unlink()
    (tmp_path / "in.csv").write_text("x,y\n0.1,0.2\n")
    predict = ["action=predict", f"run={folder}", "input=in.csv", "output=out.csv"]
    for arguments in (
        predict,
        ["action=export", f"run={folder}", "output=net.onnx"],
        ["action=gradcheck", f"run={folder}"],
        [f"resume={folder}"],
        [f"model.start={folder}"],
    ):
        assert "trust=true" in refusal(*arguments)
    with pytest.raises(InputError, match="would run the code"):
        relode.load(folder)
    run("action=report", f"run={folder}")
    assert not (tmp_path / "imported").exists()
    run(*predict, "trust=true")
    assert (tmp_path / "imported").exists()


def test_an_interpolation_is_refused_and_never_resolved(run, refusal, altered):
    path = altered("relu", lambda content: content["config"].update(metric="${oc.env:HOME}"))
    with pytest.raises(InputError, match="interpolation"):
        relode.load(path)
    config = run("model=square", "model.depth=2").folder / "config.yaml"
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"metric": "${oc.env:HOME}"}))
    assert "interpolation" in refusal(f"resume={config.parent}")
    run(f"resume={config.parent}", "trust=true")
    assert "${oc.env:HOME}" in config.read_text()


def test_pickled_objects_and_yaml_tags_are_refused_even_with_trust(altered, refusal, tmp_path):
    path = altered("relu", lambda content: content.update(more=Touching()))
    assert "more than tensors" in refusal("action=export", f"run={path}", "output=net.onnx", "trust=true")
    (tmp_path / "config.yaml").write_text("seed: !!python/object/apply:builtins.open [touched, w]")
    assert "damaged" in refusal(f"resume={tmp_path}", "trust=true")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_truncated_checkpoint_is_named_as_such(share, tmp_path):
    content = (KEPT / "table.ckpt").read_bytes()
    (tmp_path / "model.ckpt").write_bytes(content[: int(share * len(content))])
    with pytest.raises(InputError, match="truncated or damaged"):
        relode.load(tmp_path)


def test_one_wrong_bit_in_a_weight_is_noticed(tmp_path):
    path = Path(shutil.copy(KEPT / "table.ckpt", tmp_path))
    weight = max(torch.load(path, weights_only=True)["state"].values(), key=torch.numel)
    content = bytearray(path.read_bytes())
    content[content.index(weight.numpy().tobytes()) + 6] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        relode.load(path)


def test_a_truncated_last_checkpoint_is_not_trained_over(run, refusal):
    last = run("data=cubic", "trainer.max_steps=1").folder / "last.ckpt"
    last.write_bytes(last.read_bytes()[:999])
    assert "last.ckpt is truncated" in refusal(f"resume={last.parent}")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: content.update(format=99), "format version 99, newer .* Upgrade"),
        (lambda content: content.update(kind="os.system"), "no model of the kind"),
        (lambda content: content.pop("format"), "not a relode checkpoint"),
        (lambda content: content["state"].popitem(), "do not fit"),
        (lambda content: content["spec"].update(network=[]), "do not fit"),
        (lambda content: content["spec"]["solver"].update(steps=10**9), "100,000"),
        (lambda content: content["spec"]["network"]["fields"][0].update(nodes=10**9), "4,096"),
        (lambda content: content["spec"]["network"].update(widths=[10**6]), "far larger"),
        (lambda content: content["spec"]["network"].update(classical=10**9), "far larger"),
        (lambda content: content["spec"]["network"]["fields"][0].update(_target_="os.getcwd"), "would run"),
    ],
)
def test_an_altered_checkpoint_is_explained(change, cause, altered):
    with pytest.raises(InputError, match=cause):
        relode.load(altered("table", change))
