"""Runs on a GPU, beside the same on the CPU."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import relode

MODELS = [
    "data=circle data.points=100",
    "data=peaks data.points=100 model.levels=2",
    "field=hamiltonian optimizer=sgd data.points=100 data.batch_size=32",
    "field=antisymmetric solver=dopri5 gradient=adjoint data.points=100",
    "data=cubic gradient=checkpoint",
    "data=shapes data.points=16",
    "model=square",
    "model=polynomial",
    "model=takagi",
    "model=self_similar",
    "model=width3 model.depth=3",
    "table",
    "series",
]


@pytest.fixture
def there(device):
    return f"trainer.accelerator={device}"


@pytest.mark.parametrize("choices", MODELS)
def test_a_gpu_gives_what_the_cpu_gives(choices, device, there, run, weights, request):
    arguments = choices.split() if "=" in choices else request.getfixturevalue(choices)
    arguments += ["trainer.max_steps=6", "backend=torch"]
    devices = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, inputs, value: devices.add(value.device.type) if torch.is_tensor(value) else None
    ):
        gpu = run(*arguments, there)
    assert device in devices
    assert torch.allclose(weights(gpu.folder), weights(run(*arguments).folder), rtol=1e-5, atol=1e-6)
    assert all(tensor.is_cpu for tensor in relode.load(gpu.folder).state_dict().values())


def test_float32_learns_the_circle(there, run):
    assert run(there, "trainer.precision=32").metrics["test/accuracy"] >= 0.98


@pytest.mark.parametrize("gradient", ["direct", "checkpoint"])
def test_the_gradient_test_passes(gradient, there, run):
    metrics = run(there, "action=gradcheck", "data.points=40", f"gradient={gradient}").metrics
    assert metrics["gradcheck/passed"]


@pytest.mark.parametrize("optimizer", ["adam", "sgd", "lbfgs", "gauss_newton"])
def test_a_run_on_a_gpu_resumes(optimizer, there, command, run, signals, weights):
    arguments = [there, "data.points=100", f"optimizer={optimizer}", "trainer.max_steps=6"]
    signals[2] = signal.SIGTERM
    stopped = command(*arguments)
    assert stopped.metrics["status"] == "interrupted"
    resumed = run(f"resume={stopped.folder}")
    assert torch.allclose(weights(resumed.folder), weights(run(*arguments).folder))


@pytest.mark.parametrize("data", ["table", "series"])
def test_its_run_predicts_on_a_machine_without_one(data, there, run, request):
    arguments = [*request.getfixturevalue(data), "trainer.max_steps=6", "backend=torch"]
    predict = ["action=predict", f"input={data}.csv"]
    run(*predict, f"run={run(*arguments).folder}", "output=cpu.csv")
    subprocess.run(
        [sys.executable, "-m", "relode", *predict, f"run={run(*arguments, there).folder}", "output=gpu.csv"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "-1"},
        check=True,
    )
    found, expected = (np.loadtxt(name, delimiter=",", skiprows=1) for name in ("gpu.csv", "cpu.csv"))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_two_gpus_match_one(device, there, run, weights):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    arguments = [there, "data.points=101", "optimizer=adam", "trainer.max_steps=6"]
    assert torch.allclose(
        weights(run(*arguments, "trainer.devices=2").folder), weights(run(*arguments).folder)
    )


def test_a_gpu_that_is_absent_is_refused(refusal, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no CUDA device" in refusal("trainer.accelerator=gpu")


@pytest.mark.parametrize(
    "choices", ["data=roll data.points=300", "data=pendulum", "data=pendulum model=plan"]
)
def test_a_flow_and_the_controllers_give_what_the_cpu_gives(choices, there, run):
    arguments = [*choices.split(), "trainer.max_steps=2", "trainer.precision=64"]
    gpu, cpu = run(*arguments, there).metrics, run(*arguments).metrics
    key = "test/nll" if "test/nll" in cpu else "idle/test/cost"
    assert gpu[key] == pytest.approx(cpu[key], rel=1e-3)
