import os
import random
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import relode
from relode import FixedStep, solve
from relode.ode.arguments import make_scheme, read_times
from relode.ode.controls import KINDS
from relode.ode.derivatives.jacobians import pull_back_each
from relode.ode.drive import HOLDS
from relode.ode.fields.base import ACTIVATIONS

METHODS = ["euler", "midpoint", "heun2", "rk4"]


def results(field, y0, times, **options):
    y0 = y0.detach().requires_grad_()
    states = solve(field, y0, times, **options)
    cotangent = torch.linspace(-1, 2, 2 * states.numel(), dtype=y0.dtype)[::2].view(states.shape)
    return states, *torch.autograd.grad(states, [y0, *field.parameters()], cotangent)


def assert_agree(found, expected, tolerance=1e-10):
    for one, other in zip(found, expected, strict=True):
        assert (one - other).abs().max() <= tolerance * max(other.abs().max(), 1)


@st.composite
def problems(draw, lone=False):
    torch.manual_seed(draw(st.integers(0, 1000)))
    width, inputs, activation = (
        draw(st.integers(1, 5)),
        draw(st.integers(0, 2)),
        draw(st.sampled_from([*ACTIVATIONS])),
    )
    if lone:
        batch, hidden, shape = 1, [draw(st.integers(16, 33))], {}
    else:
        batch, hidden = (
            draw(st.sampled_from([1, 3, 5, 13, 32, 67])),
            draw(st.lists(st.integers(1, 7), max_size=3)),
        )
        control = draw(st.sampled_from(KINDS))
        nodes = 1 if control == "constant" else draw(st.integers(1, 5))
        shape = {"linear": draw(st.booleans()), "control": control, "nodes": nodes}
    field = relode.MLPField(
        width, hidden, activation, inputs=inputs, power=draw(st.integers(1, 3)), **shape
    ).double()
    for weight in field.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    y0 = torch.rand(width, 2 * batch, dtype=torch.float64).T[::2] - 0.5
    times = torch.rand(4, batch, dtype=torch.float64).sort(dim=0, descending=draw(st.booleans())).values
    solver = FixedStep(
        draw(st.sampled_from(METHODS)), draw(st.integers(1, 2)), draw(st.sampled_from([None, 0.2]))
    )
    options = {"solver": solver}
    if inputs:
        options["inputs"] = torch.randn((4, batch, inputs) if draw(st.booleans()) else (4, inputs)) / 8
        options["hold"] = draw(st.sampled_from(HOLDS))
    return field, y0, times if draw(st.booleans()) else times[:, 0], options


@settings(max_examples=80)
@given(problems() | problems(lone=True), st.sampled_from(["direct", "checkpoint"]))
def test_the_kernels_give_pytorchs_states_and_gradients(problem, gradient):
    *arguments, options = problem
    found = results(*arguments, backend="fused", gradient=gradient, **options)
    assert_agree(found, results(*arguments, backend="torch", **options))


@settings(max_examples=40)
@given(problems() | problems(lone=True))
def test_the_kernels_give_pytorchs_sensitivities(problem):
    *arguments, options = problem
    fused, plain = (
        relode.Sensitivity(*arguments, backend=backend, **options) for backend in ("fused", "torch")
    )
    v, w = torch.randn(plain.shape[1]).double(), torch.randn(plain.shape[0]).double()
    dense = fused.dense()
    found = fused.matvec(v), dense @ v, fused.rmatvec(w), w @ dense
    assert_agree(found, [plain.matvec(v)] * 2 + [plain.rmatvec(w)] * 2)


def test_the_kernels_give_each_of_many_samples_its_gradient():
    field, y0 = relode.AntisymmetricField(3, 2).double(), torch.randn(35, 2, 3).double()
    scheme = make_scheme(field, y0, read_times([0, 1], y0), FixedStep("euler", 3), None)
    assert_agree(*(pull_back_each(scheme, y0, backend)[1](y0.cos()) for backend in ("fused", "torch")))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["float64", "float32"])
def test_activations_are_right_from_tiny_to_saturated(activation, dtype):
    sizes = torch.cat([torch.logspace(-30, 30, 301), torch.linspace(0, 100, 301)])
    field = relode.LayerField(2, activation=activation).to(dtype)
    field.weight.data = field.weight.new_tensor([[[0, 0], [1, 0]]])
    y0 = torch.stack([torch.cat([sizes, -sizes]), torch.zeros(2 * len(sizes))], 1).to(dtype).requires_grad_()
    values = solve(field, y0, [0, 1], solver=FixedStep("euler"), backend="fused")[-1, :, 1]
    exact, eps = ACTIVATIONS[activation](y0[:, 0].double()), torch.finfo(dtype).eps
    torch.testing.assert_close(
        values.double(), exact, rtol=8 * eps, atol=eps if activation == "sin" else 1e-34
    )
    slopes, exact_slopes = (torch.autograd.grad(each.sum(), y0)[0][:, 0] for each in (values, exact))
    torch.testing.assert_close(slopes, exact_slopes, rtol=0, atol=8 * eps)


def test_a_lone_trajectory_is_right_in_float32():
    arguments, solver = (relode.MLPField(2, power=3), torch.randn(2), [0, 0.2, 0.5]), FixedStep()
    assert_agree(
        *(results(*arguments, solver=solver, backend=backend) for backend in ("fused", "torch")), 1e-5
    )


@pytest.mark.parametrize("pool", [False, True], ids=["PyTorch's threads", "a pool"])
def test_a_thread_count_always_gives_the_same_bits(monkeypatch, pool):
    if pool:
        monkeypatch.setattr("relode.ode.cpu.threads._openmp", lambda process: None)
    monkeypatch.setattr("relode.ode.cpu.launch.LEAST_WORK", 1)
    arguments = relode.LayerField(5, 3).double(), torch.randn(333, 5).double(), [0, 1]
    runs = []
    for threads in (1, 3, 3, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        runs.append(results(*arguments, solver=FixedStep("rk4", 6)))
    torch.testing.assert_close(runs[2:], [runs[1]] * 2, rtol=0, atol=0)
    assert_agree(runs[1], runs[0], 1e-13)
    assert not torch.equal(runs[1][2], runs[0][2]), "the threads sum in another order"


@pytest.mark.parametrize("per_sample", [False, True])
def test_threads_share_adaptive_steps_and_the_adjoint(monkeypatch, per_sample):
    monkeypatch.setattr("relode.ode.cpu.systems.LEAST_SHARED_EVALUATION", 1)
    monkeypatch.setattr("relode.ode.cpu.launch.LEAST_WORK", 1)
    arguments = relode.LayerField(5, 3).double(), torch.randn(333, 5).double(), [0, 0.5, 1]
    runs = []
    for threads in (1, 3, 3, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        runs.append(results(*arguments, solver=relode.Adaptive(per_sample=per_sample), gradient="adjoint"))
    torch.testing.assert_close(runs[2:], [runs[1]] * 2, rtol=0, atol=0)
    assert_agree(runs[1], runs[0], 1e-9)
    assert torch.equal(runs[1][0], runs[0][0])
    assert not torch.equal(runs[1][2], runs[0][2]), "the threads sum in another order"


@pytest.mark.parametrize("seed", range(12))
def test_wide_layers_give_pytorchs_gradients(seed):
    draw = random.Random(seed)
    width, hidden = draw.choice([1, 3, 9, 20]), [draw.choice([47, 64, 130]), draw.choice([65, 128, 150])]
    dtype, batch = draw.choice([torch.float32, torch.float64]), draw.choice([1, 7, 40])
    field = relode.MLPField(
        width, hidden, linear=True, nodes=draw.choice([1, 2]), control="piecewise_linear"
    ).to(dtype)
    for weight in field.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    options = {"solver": FixedStep("heun2", 2), "gradient": draw.choice(["direct", "checkpoint", "adjoint"])}
    arguments = field, torch.randn(batch, width, dtype=dtype), [0, 1]
    found, expected = (results(*arguments, backend=backend, **options) for backend in ("fused", "torch"))
    assert_agree(found, expected, 1e-12 if dtype == torch.float64 else 1e-4)


def test_memory_is_used_again_only_when_nothing_refers_to_it(monkeypatch):
    monkeypatch.setattr("relode.ode.cpu.memory.LEAST_KEPT", 0)
    field, starts, solver = (
        relode.LayerField(8).double(),
        torch.randn(3, 100, 8).double(),
        FixedStep("euler", 4),
    )

    def run(backend):
        ends = [solve(field, y0, [0, 1], solver=solver, backend=backend)[-1] for y0 in starts]
        first = torch.autograd.grad(ends[0].sum(), field.weight, retain_graph=True)
        ends.append(solve(field, -starts[0], [0, 1], solver=solver, backend=backend)[-1])
        return *ends, *first, *torch.autograd.grad(sum(ends).square().sum(), field.weight)

    assert_agree([*run("fused"), *run("fused")], run("torch") * 2)


class Doubled(relode.LayerField):
    def forward(self, t, y):
        return 2 * super().forward(t, y)


def hooked(nodes):
    field = relode.LayerField(2, nodes)
    field.register_forward_hook(lambda module, arguments, value: 2 * value)
    return field


@pytest.mark.parametrize("make", [lambda nodes: Doubled(2, nodes), hooked], ids=["overridden", "hooked"])
@pytest.mark.parametrize(("nodes", "backend"), [(1, "fused"), (2, "torch")])
def test_a_changed_field_is_not_run_as_the_built_in_one(make, nodes, backend):
    field, y0, stats = make(nodes), torch.randn(3, 2), relode.Stats()
    end = solve(field, y0, [0, 0.5, 0.6, 0.7, 0.8, 1], solver=FixedStep("euler"), stats=stats)[1]
    torch.testing.assert_close(end, y0 + torch.tanh(y0 @ field.weight[0].T))
    assert stats.backend == backend
    if backend == "torch":
        with pytest.raises(relode.InputError, match="changes a built-in one"):
            solve(field, y0, [0, 1], solver=FixedStep("euler"), backend="fused")


def test_a_weight_of_another_shape_is_refused_and_not_read_past_its_end():
    field = relode.LayerField(3)
    field.bias = torch.nn.Parameter(torch.zeros(1, 1))
    with pytest.raises(relode.InputError, match="shapes"):
        solve(field, torch.randn(3, 3), [0, 1], solver=FixedStep(), backend="fused")


@pytest.mark.posix
def test_the_first_compile_is_announced_and_later_processes_reuse_or_mend_it(tmp_path):
    """Beside this kernel's source nothing can be written, as in a read-only install."""
    (tmp_path / "__pycache__").touch()
    (tmp_path / "tiny.py").write_text(
        "import runpy, sys\n"
        "kernel = runpy.run_path(sys.argv[1])['kernel']\n"
        "def double(x): return 2 * x\n"
        "print(kernel(double)(21))\n"
    )
    source = os.path.join(relode.__path__[0], "ode", "cpu", "compiling.py")  # noqa: PTH118

    def run(cache):
        variables = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
        variables |= {"XDG_CACHE_HOME": str(cache), "HOME": str(cache)}
        done = subprocess.run(
            [sys.executable, tmp_path / "tiny.py", source], env=variables, capture_output=True, text=True
        )
        assert done.stdout == "42\n", done.stderr
        return done.stderr

    assert "the first time only" in run(tmp_path / "home")
    assert run(tmp_path / "home") == ""
    (stored,) = (tmp_path / "home").rglob("*.nbc")
    stored.write_bytes(stored.read_bytes()[:-1000] + bytes(1000))
    assert "damaged" in run(tmp_path / "home")
    assert run(tmp_path / "home") == ""
    stored.unlink(), stored.mkdir()  # It cannot be written, as on a full disk.
    assert "goes on without keeping" in run(tmp_path / "home")
    assert "NUMBA_CACHE_DIR" in run(tmp_path / "__pycache__")


@pytest.mark.posix
@pytest.mark.slow
def test_an_interrupt_stops_a_long_solve_by_fixed_steps():
    """Uninterrupted, it would take hours."""
    program = (
        "import os, signal, threading, torch, relode\n"
        "field = relode.MLPField(2, [64, 64]).requires_grad_(False)\n"
        "def solve(samples, steps):\n"
        "    solver = relode.FixedStep('rk4', steps)\n"
        "    relode.solve(field, torch.ones(samples, 2), [0, 1], solver=solver, backend='fused')\n"
        "solve(200_000, 1)\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()\n"
        "solve(200_000, 100_000)\n"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=200)
    assert "KeyboardInterrupt" in done.stderr
