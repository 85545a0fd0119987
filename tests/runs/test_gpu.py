import signal

import pytest
import torch

import relode

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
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


@needs_gpu
@pytest.mark.parametrize("choices", MODELS)
def test_a_gpu_gives_what_the_cpu_gives(choices, run, weights, request):
    arguments = choices.split() if "=" in choices else request.getfixturevalue(choices)
    arguments += ["trainer.max_steps=6", "backend=torch"]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_allocated()
    gpu, cpu = run(*arguments, "trainer.accelerator=gpu"), run(*arguments)
    assert torch.cuda.max_memory_allocated() > before
    assert torch.allclose(weights(gpu.folder), weights(cpu.folder), rtol=1e-5, atol=1e-6)
    assert all(tensor.is_cpu for tensor in relode.load(gpu.folder).state_dict().values())


@needs_gpu
@pytest.mark.parametrize("optimizer", ["adam", "lbfgs", "gauss_newton"])
def test_a_run_on_a_gpu_resumes(optimizer, command, run, signals, weights):
    arguments = [
        "trainer.accelerator=gpu",
        "data.points=100",
        f"optimizer={optimizer}",
        "trainer.max_steps=6",
    ]
    signals[2] = signal.SIGTERM
    resumed = run(f"resume={command(*arguments).folder}")
    assert torch.allclose(weights(resumed.folder), weights(run(*arguments).folder))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_match_one(run, weights):
    arguments = ["trainer.accelerator=gpu", "data.points=101", "optimizer=adam", "trainer.max_steps=6"]
    assert torch.allclose(
        weights(run(*arguments, "trainer.devices=2").folder), weights(run(*arguments).folder)
    )


def test_a_gpu_that_is_absent_is_refused(refusal, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no CUDA device" in refusal("trainer.accelerator=gpu")
