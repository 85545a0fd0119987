"""Exported files, loaded here without relode's help and compared with the run's model on other inputs."""

import json

import numpy as np
import pytest
import torch

import relode
from relode.cli.actions import export, export_formats, train

onnxruntime = pytest.importorskip("onnxruntime")

refused_by_old_exporter = pytest.mark.xfail(
    torch.__version__ < "2.7", reason="The ONNX exporter of PyTorch 2.6 loses digits", strict=False
)


@pytest.fixture
def saved(run, monkeypatch):
    """The folder of a run whose weights are shaken in place of training, scoring and drawing."""

    def shake(settings, record):
        model = train.make_task(settings).model
        for weight in model.parameters() if model.kind != "relu" else ():
            weight.data += 0.1 * torch.randn_like(weight)
        train.write_checkpoint(record.folder / "model.ckpt", train.describe(model, settings.stored()))
        return []

    monkeypatch.setattr(train, "train", shake)
    return lambda arguments: run(*arguments.split()).folder


@pytest.fixture
def exported(run):
    """The exported file as a function of a tensor, and its description."""

    def call(folder, suffix):
        result = run("action=export", f"run={folder}", f"output=net.{suffix}")
        assert not result.err
        if suffix == "pt2":
            files = {"relode.json": ""}
            return torch.export.load("net.pt2", extra_files=files).module(), json.loads(files["relode.json"])
        session = onnxruntime.InferenceSession("net.onnx")
        description = json.loads(session.get_modelmeta().custom_metadata_map["relode"])
        return lambda x: torch.from_numpy(session.run(["output"], {"input": x.numpy()})[0]), description

    return call


def expected(folder, inputs):
    model = relode.load(folder)
    with model.integrator.using(backend="torch"), torch.no_grad():
        return model(inputs)


@pytest.mark.parametrize("suffix", ["onnx", "pt2"])
def test_a_relu_net_keeps_its_digits_and_gives_nan_outside_its_interval(saved, exported, suffix):
    net, description = exported(saved("model=square model.depth=6 data.interval=[0.1,0.7]"), suffix)
    x = torch.tensor([[0.1], [0.7], [1 / 3], [0.1 - 1e-12], [0.7 + 1e-12]], dtype=torch.float64)
    knots = np.linspace(0.1, 0.7, 65)
    np.testing.assert_allclose(net(x)[:3], np.interp(x[:3], knots, knots**2), rtol=1e-14)
    assert net(x)[3:].isnan().all()
    assert description == {"interval": [0.1, 0.7]}


@pytest.mark.parametrize("suffix", ["onnx", "pt2"])
@refused_by_old_exporter
def test_a_regressor_takes_its_own_units_with_categories_and_missing_cells(saved, exported, tmp_path, suffix):
    rows = (f"{1000 + n},{'abc'[n % 3]},{n % 7 or ''},{50 * n}" for n in range(40))
    (tmp_path / "t.csv").write_text("\n".join(["size,kind,gappy,price", *rows]))
    folder = saved("data=table data.path=t.csv data.target=price field=mlp solver.steps=3")
    net, description = exported(folder, suffix)
    x = torch.tensor([[1003, 2, 4], [1050, np.nan, np.nan], [np.nan, 7, 1]], dtype=torch.float64)
    torch.testing.assert_close(net(x), expected(folder, x), rtol=1e-13, atol=0)
    assert (description["inputs"], description["categories"]) == (
        ["size", "kind", "gappy"],
        {"kind": list("abc")},
    )


@pytest.mark.parametrize(
    "choices",
    [
        "field=hamiltonian field.activation=softplus field.control=piecewise_linear field.horizon=0.7",
        "field=antisymmetric field.activation=sin field.control=polynomial solver=rk4 model.blocks=[3,2]",
    ],
)
@refused_by_old_exporter
@pytest.mark.slow
def test_fields_solvers_and_controls_reach_onnx_in_full_precision(saved, exported, choices):
    folder, x = saved(f"{choices} solver.steps=1"), torch.randn(7, 2, dtype=torch.float64)
    net, description = exported(folder, "onnx")
    torch.testing.assert_close(net(x), expected(folder, x), rtol=1e-12, atol=1e-12)
    assert description["classes"] == ["inner", "outer"]


def test_a_segmenter_reaches_onnx_in_float32(saved, exported):
    folder, x = (
        saved("data=shapes data.points=4 model.blocks=[2,3,2] solver.steps=1"),
        torch.randn(2, 1, 32, 32),
    )
    torch.testing.assert_close(
        exported(folder, "onnx")[0](x), expected(folder, x).float(), rtol=1e-4, atol=1e-4
    )


def test_a_file_that_disagrees_with_the_model_does_not_replace_the_old_one(
    saved, refusal, tmp_path, monkeypatch
):
    def rounding(*arguments):
        content, loaded = export_formats.write_onnx(*arguments)
        return content, lambda x: (loaded(x)[0].float(),)

    monkeypatch.setattr(export, "write_onnx", rounding)
    (tmp_path / "net.onnx").write_text("old")
    assert "differs" in refusal("action=export", f"run={saved('model=square')}", "output=net.onnx")
    assert (tmp_path / "net.onnx").read_text() == "old"


@pytest.mark.parametrize(
    ("choices", "output", "message"),
    [
        ("solver=dopri5", "net.pt2", "fixed-step solver"),
        ("data=cubic", "net.pt2", "no fixed graph"),
        ("solver=rk4 solver.steps=2000 field.nodes=1", "net.pt2", "past the limit"),
        ("model=square", "net.pt", "FILE.pt2"),
        ("model=square", "net.onnx", "relode[onnx]"),
    ],
)
def test_what_cannot_be_exported_is_refused(saved, refusal, monkeypatch, tmp_path, choices, output, message):
    monkeypatch.setattr(export, "find_spec", lambda name: None)
    assert message in refusal("action=export", f"run={saved(choices)}", f"output={output}")
    assert not (tmp_path / output).exists()
