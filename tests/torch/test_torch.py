"""`jaxstoi.torch`. `test_contract.py` also runs every array metric in the registry through it."""

import copy
import doctest
import os
import pickle
import subprocess
import sys
import warnings
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx

import jaxstoi
from jaxstoi.metrics import registry
from jaxstoi.metrics.avintell.covariates import Covariate
from jaxstoi.numerics import literal
from tests.conftest import ROOT, record_compilations
from tests.support.oracles import assert_close, compute_expected_score, compute_relative_error

torch = pytest.importorskip("torch")
torchmetrics = pytest.importorskip("torchmetrics")

from jaxstoi.torch import Loss, Metric, interop, loss, metric  # noqa: E402

RATE, SIZE = 16000, 24000
LENGTHS = [SIZE, 23300, 23800]


@pytest.fixture
def batch(pairs):
    """The estimate and the target."""
    return tuple(torch.tensor(s[:, 4000 : 4000 + SIZE], dtype=torch.float32) for s in pairs[::-1])


def compute_loss_and_gradient(function, estimate, *args, **options):
    """Return the loss `function` at `estimate`, and the gradient of its sum."""
    estimate = estimate.detach().requires_grad_()
    value = function(estimate, *args, **options)
    value.sum().backward()
    return value.detach(), estimate.grad


def compute_torch_si_sdr(estimate, target):
    projection = target * (estimate * target).sum(-1, True) / target.square().sum(-1, True)
    return 10 * torch.log10(projection.square().sum(-1) / (estimate - projection).square().sum(-1))


def compute_torch_loss(estimate, target):
    return -compute_torch_si_sdr(estimate.float(), target).mean()


def create_filter_model():
    torch.manual_seed(0)
    return torch.nn.Conv1d(1, 1, 5, padding=2)


@pytest.mark.parametrize("name", ["stoi", "estoi"])
def test_values_match_pystoi_and_gradients_match_autograd(batch, name):
    weights = torch.tensor([1.0, -2.0, 3.0])
    padding = torch.arange(SIZE) >= torch.tensor(LENGTHS)[:, None]
    inputs = [signal.masked_fill(padding, torch.nan).requires_grad_() for signal in batch]
    losses = Loss(name, RATE, reduction="none")(*inputs, lengths=torch.tensor(LENGTHS))
    (losses @ weights).backward()

    y, x = (signal.double().requires_grad_() for signal in batch)
    items = [(a[:n], b[:n]) for a, b, n in zip(x, y, LENGTHS, strict=True)]
    assert_close(
        losses.detach(),
        [1 - compute_expected_score(name, a.detach(), b.detach()) for a, b in items],
    )
    scores = torch.stack([getattr(literal, name)(*item, RATE) for item in items])
    (-scores @ weights.double()).backward()
    for actual_input, expected_input in zip(inputs, (y, x), strict=True):
        assert compute_relative_error(actual_input.grad, expected_input.grad.numpy()) < 1e-4
        assert not actual_input.grad[padding].any()


def test_reductions_skip_an_item_without_speech_in_both_libraries(batch):
    y, x = batch
    x[1] = 0
    item_losses = [
        1 - compute_expected_score("stoi", x[0], y[0]),
        0,
        1 - compute_expected_score("stoi", x[2], y[2]),
    ]
    for reduction, expected_loss in {
        "none": item_losses,
        "sum": sum(item_losses),
        "mean": sum(item_losses) / 2,
    }.items():
        value, gradient = compute_loss_and_gradient(Loss("stoi", RATE, reduction), y, x)
        assert_close(
            [value, jaxstoi.stoi_loss(x, y, RATE, reduction=reduction)], [expected_loss] * 2
        )
        assert gradient.isfinite().all()
        assert gradient.any(1).tolist() == [True, False, True]
    assert compute_loss_and_gradient(Loss("stoi", RATE), y[:0], x[:0])[0] == 0


def test_one_target_broadcasts_over_batch_axes_in_float64():
    generator = torch.Generator().manual_seed(0)
    y, x = (torch.randn(s, generator=generator).double().requires_grad_() for s in [(2, 2, 5), 5])
    assert torch.autograd.gradcheck(Loss("si_sdr", RATE, "none"), (y, x))
    assert_close(
        Loss("si_sdr", RATE, "none")(y, x).detach(), -compute_torch_si_sdr(y, x).detach(), 1e-10
    )
    assert not jax.enable_x64.value


def test_options_are_passed_to_the_measure(batch):
    y, x = batch
    value = Loss("stoi", RATE, extended=True)(y[0], x[0])
    assert_close(value, 1 - compute_expected_score("estoi", x[0], y[0]))
    value = Loss("ni_stoi", RATE, full_scale_db_spl=None)(y[0], full_scale_db_spl=40)
    assert_close(value, 1 - compute_expected_score("ni_stoi", x[0], y[0], level=40))
    centered = (signal - signal.mean(-1, True) for signal in batch)
    assert_close(
        Loss("si_sdr", RATE, zero_mean=True)(y + 1, x), compute_torch_loss(*centered), 1e-4
    )


def test_a_model_takes_values_for_each_item_as_tensors(batch):
    covariates = [Covariate("pta", (), 30.0, 20.0)]
    model = jaxstoi.AVIntell(reference=False, covariates=covariates, rngs=nnx.Rngs(1))
    restored = pickle.loads(pickle.dumps(Loss("avintell", RATE, "none", model=model)))
    losses = restored(batch[0], covariates={"pta": torch.tensor([0.0, 50.0, 90.0])})
    scores = jaxstoi.avintell(None, batch[0], RATE, model=model, covariates={"pta": [0, 50, 90]})
    assert_close(losses, 1 - scores)


@pytest.mark.parametrize("half_dtype", [torch.bfloat16, torch.float16])
def test_combined_loss_with_autocast_scaling_and_accumulation(batch, half_dtype):
    def compute_weight_gradient(function):
        model, scaler = create_filter_model(), torch.amp.GradScaler("cpu", init_scale=16.0)
        for y, x in zip(*batch, strict=True):
            with torch.autocast("cpu", half_dtype):
                output = model(y[None])
                total = function(output, x[None]) + torch.nn.functional.l1_loss(output, x[None])
            assert (output.dtype, total.dtype) == (half_dtype, torch.float32)
            scaler.scale(total).backward()
        scaler.unscale_(torch.optim.SGD(model.parameters()))
        return model.weight.grad.numpy()

    assert (
        compute_relative_error(
            compute_weight_gradient(Loss("si_sdr", RATE)),
            compute_weight_gradient(compute_torch_loss),
        )
        < 1e-2
    )


@pytest.mark.parametrize("name", ["stoi", "si_sdr"])
def test_overflow_propagates_to_the_gradient(batch, name):
    y, x = batch
    y[0, 9] = torch.inf
    value, gradient = compute_loss_and_gradient(Loss(name, RATE), y[:1], x[:1])
    assert value.isnan()
    assert gradient.isnan().any()
    value, gradient = compute_loss_and_gradient(Loss(name, RATE, "none"), y, x)
    assert value.isnan().tolist() == gradient.isnan().any(1).tolist() == [True, False, False]


def test_compile_deepcopy_and_grad_modes_preserve_results(batch):
    (y, x), criterion = batch, Loss("si_sdr", RATE)
    value, gradient = compute_loss_and_gradient(lambda y, x: compute_torch_loss(y.tanh(), x), y, x)
    compiled = torch.compile(lambda y, x: criterion(y.tanh(), x), backend="aot_eager")
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns at a graph break
        results = [compute_loss_and_gradient(compiled, y, x)]
    results += [compute_loss_and_gradient(lambda y, x: copy.deepcopy(criterion)(y.tanh(), x), y, x)]
    results += [torch.func.grad_and_value(lambda y: criterion(y.tanh(), x))(y)[::-1]]
    for actual_value, actual_gradient in results:
        assert_close(actual_value, value, 1e-4)
        assert compute_relative_error(actual_gradient, gradient.numpy()) < 1e-4
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            result = criterion(y.tanh().requires_grad_(), x)
        assert not result.requires_grad
        assert_close(result, value, 1e-4)


def test_backward_can_be_repeated_but_not_differentiated(batch):
    y, x = batch[0].requires_grad_(), batch[1]
    value = Loss("si_sdr", RATE)(y, x)
    (twice,) = torch.autograd.grad(2 * value, y, retain_graph=True)
    (once,) = torch.autograd.grad(value, y, create_graph=True)
    assert torch.equal(twice, 2 * once)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (once.square().sum() + y.sum()).backward()


@pytest.mark.parametrize("is_accelerator", [False, True])
def test_changing_lengths_compile_few_programs(is_accelerator, request):
    if is_accelerator:
        request.getfixturevalue("as_accelerator")
    rng, criterion = np.random.default_rng(0), Loss("si_sdr", RATE, "none")
    with record_compilations() as names:
        for size in rng.integers(2 * RATE, 8 * RATE, 20):
            y, x = torch.tensor(rng.normal(size=(2, rng.integers(1, 6), size)), dtype=torch.float32)
            assert_close(
                compute_loss_and_gradient(criterion, x + y, x)[0],
                -compute_torch_si_sdr(x + y, x),
                1e-4,
            )
    assert 0 < len(names) <= 5


def test_dlpack_path_matches_pytorch(batch, as_accelerator, monkeypatch):
    monkeypatch.setattr(interop, "score_on_host", None)
    y, x = batch[0].bfloat16()[:, None].mT.contiguous().mT, batch[1][0]
    value, gradient = compute_loss_and_gradient(Loss("si_sdr", RATE), y, x, lengths=20000)
    expected_value, expected_gradient = compute_loss_and_gradient(
        lambda y: compute_torch_loss(y[..., :20000], x[:20000]), y
    )
    assert_close(value, expected_value, 1e-4)
    assert compute_relative_error(gradient.float(), expected_gradient.float().numpy()) < 1e-2


def test_unsupported_device_warns_once(batch, monkeypatch):
    assert interop._find_jax_device(torch.device("cuda", 99)) is None
    with pytest.warns(UserWarning, match=r"jax\[cuda"):
        interop._warn_cpu_fallback("cuda")
    monkeypatch.setattr(interop, "_find_jax_device", lambda device: None)
    with pytest.warns(UserWarning, match="copies the tensors to the CPU") as caught:
        values = [compute_loss_and_gradient(Loss("si_sdr", RATE), *batch)[0] for _ in range(2)]
    assert len(caught) == 1
    assert_close(values, [compute_torch_loss(*batch)] * 2, 1e-4)


def test_cpu_tensors_are_scored_without_a_cpu_backend(batch, as_accelerator, monkeypatch):
    local_devices = jax.local_devices()

    def list_devices(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return local_devices

    monkeypatch.setattr(jax, "local_devices", list_devices)
    monkeypatch.setattr(jax.dlpack, "from_dlpack", None)  # it needs the tensor's backend
    value, gradient = compute_loss_and_gradient(Loss("si_sdr", RATE), *batch)
    expected_value, expected_gradient = compute_loss_and_gradient(compute_torch_loss, *batch)
    assert_close(value, expected_value, 1e-4)
    assert compute_relative_error(gradient, expected_gradient.numpy()) < 1e-4


def test_a_distributed_process_selects_its_gpu_before_loading_a_model(monkeypatch):
    estimate = mock.Mock(torch.Tensor, device=torch.device("cuda", 3))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(interop, "is_jax_initialized", lambda: False)
    monkeypatch.setattr(jax.config, "update", update := mock.Mock())
    monkeypatch.setattr(registry, "build_measure", mock.Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        Loss("avintell", RATE)(estimate, estimate)
    update.assert_called_once_with("jax_cuda_visible_devices", "3")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda y, x: Loss("pesq", RATE), "no metric 'pesq' for arrays; choose from stoi"),
        (lambda y, x: Loss("stoi", 16), "not kHz"),
        (lambda y, x: Loss("stoi", RATE, "max"), "'mean', 'sum' or 'none'"),
        (lambda y, x: jaxstoi.stoi_loss(x, y, RATE, reduction=None), "'mean', 'sum' or 'none'"),
        (lambda y, x: Loss("stoi", RATE, use_vad=False), "no option 'use_vad'.*extended"),
        (lambda y, x: Metric("stoi", RATE, zero_mean=True), "zero_mean"),
        (lambda y, x: Loss("stoi", RATE)(y), "needs a tensor as its target"),
        (lambda y, x: Loss("stoi", RATE)(y[:, None], x), "same rank"),
        (lambda y, x: Loss("stoi", RATE)(y.long(), x), "no full scale"),
        (lambda y, x: Loss("stoi", RATE)(y, x, torch.ones(3)), "lengths counts samples"),
        (lambda y, x: Loss("stoi", RATE)(y, x, torch.tensor([94, 90, 92])), "`lengths` counts"),
        (lambda y, x: jaxstoi.estoi_loss(x, y.requires_grad_(), RATE), "jaxstoi.torch.Loss"),
        (lambda y, x: jaxstoi.score([*y.requires_grad_()], sample_rate=RATE), "jaxstoi.torch.Loss"),
    ],
)
def test_invalid_arguments_raise(batch, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(*batch)


def test_metrics_match_torchmetrics_in_a_collection(batch):
    (y, x), peer_class = batch, torchmetrics.audio.ShortTimeObjectiveIntelligibility
    jaxstoi_metrics = {"stoi": Metric("stoi", RATE), "estoi": Metric("stoi", RATE, extended=True)}
    peer_metrics = {"stoi": peer_class(RATE), "estoi": peer_class(RATE, extended=True)}
    results = []
    for metrics in (jaxstoi_metrics, peer_metrics):
        collection = torchmetrics.MetricCollection(
            metrics, compute_groups=metrics is jaxstoi_metrics
        ).clone()
        collection.update(x[:1], x[:1])  # after which the two metrics' sums are equal, by chance
        last = collection(preds=y.requires_grad_(), target=x)
        results.append([*last.values(), *collection.compute().values()])
    assert_close(*results)


def test_metric_skips_padding_and_items_without_speech(batch):
    (y, x), stoi = batch, Metric("stoi", RATE)
    stoi.update(y.double(), x, torch.tensor([20000, 100, 0]))
    assert_close(stoi.compute(), compute_expected_score("stoi", x[0, :20000], y[0, :20000]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_metric_cast_to_half_precision_gives_the_float32_mean(batch, dtype):
    scores = [compute_expected_score("stoi", x, y) for y, x in zip(*batch, strict=True)]
    stoi = Metric("stoi", RATE)
    parent = torch.nn.ModuleList([stoi])
    for cast in (parent.to, parent.type, stoi.to, stoi.set_dtype, lambda _: parent.half()):
        stoi.update(*batch)
        cast(dtype)
        assert_close(stoi(*batch), np.mean(scores))
        assert_close(stoi.compute(), np.mean(scores))
        assert (stoi.compute().dtype, stoi.count.dtype) == (torch.float32, torch.int64)
        stoi.reset()
    assert parent.to("meta", dtype)[0].sum.is_meta


@pytest.mark.filterwarnings("ignore")  # Lightning's advice
def test_lightning_trains_and_logs(batch):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.loss = create_filter_model(), Loss("si_sdr", RATE)
            self.metric = Metric("stoi", RATE)

        def training_step(self, pair):
            return self.loss(self.model(pair[0]), pair[1])

        def validation_step(self, pair):
            self.metric(self.model(pair[0]), pair[1])
            self.log("stoi", self.metric)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    module, (y, x) = Module(), (signal[:, None] for signal in batch)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(y, x), 2)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, logger=False, enable_checkpointing=False
    )
    trainer.fit(module, loader, loader)
    with torch.no_grad():
        output = module.model(y)
        assert compute_torch_loss(output, x) < compute_torch_loss(create_filter_model()(y), x)
    expected_mean = np.mean(
        [compute_expected_score("stoi", a[0], b[0]) for a, b in zip(x, output, strict=True)]
    )
    assert_close(trainer.callback_metrics["stoi"], expected_mean)


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface, and forks")
def test_two_processes_share_gradients_and_a_metric_and_keep_their_loaders(batch, tmp_path):
    model, (y, x) = create_filter_model(), (signal[[0, 1, 2, 2], None] for signal in batch)
    torch.save((model, x, y), tmp_path / "job.pt")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "JAX_PLATFORMS": "cpu"}
    environment.pop("XLA_PYTHON_CLIENT_PREALLOCATE", None)
    command = [sys.executable, ROOT / "tests" / "support" / "torch_processes.py"]
    processes = [
        subprocess.Popen([*command, rank, tmp_path], env=environment, stderr=subprocess.PIPE)
        for rank in "01"
    ]
    for process in processes:
        _, stderr = process.communicate(timeout=300)
        assert process.returncode == 0, stderr
        assert b"JAX is multithreaded" not in stderr
    compute_torch_loss(model(y), x).backward()
    for rank in "01":
        gradient, mean = torch.load(tmp_path / f"{rank}.pt")
        assert compute_relative_error(gradient, model.weight.grad.numpy()) < 1e-3
        assert_close(mean, compute_torch_si_sdr(y, x).mean(), 1e-4)


@pytest.mark.parametrize("module", [loss, metric])
def test_docstrings(module):
    results = doctest.testmod(module)
    assert results.attempted
    assert not results.failed
